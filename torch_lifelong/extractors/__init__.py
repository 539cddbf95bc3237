"""Extractors: networks that turn images, texts or rows into features."""

from torch_lifelong.extractors.base import Extractor, Network
from torch_lifelong.extractors.concatenated import Concatenated
from torch_lifelong.extractors.extraction import Extraction
from torch_lifelong.extractors.huggingface import HuggingFace
from torch_lifelong.extractors.plain import Perceptron, RandomFilters
from torch_lifelong.extractors.small import MLP, ConvNet
from torch_lifelong.extractors.vision import Timm, TorchVision

__all__ = [
    "MLP",
    "Concatenated",
    "ConvNet",
    "Extraction",
    "Extractor",
    "HuggingFace",
    "Network",
    "Perceptron",
    "RandomFilters",
    "Timm",
    "TorchVision",
]
