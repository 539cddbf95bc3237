"""Curricula: which task to learn next."""

from torch_lifelong.curricula.base import Curriculum
from torch_lifelong.curricula.given import Given

__all__ = ["Curriculum", "Given"]
