"""Representations: the families of feature maps that EWA-LL chooses among."""

from torch_lifelong.representations.backbones import Backbones
from torch_lifelong.representations.bank import Bank
from torch_lifelong.representations.dictionary import Dictionary
from torch_lifelong.representations.projection import Projection, projections

__all__ = ["Backbones", "Bank", "Dictionary", "Projection", "projections"]
