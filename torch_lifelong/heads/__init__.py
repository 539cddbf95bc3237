"""Heads: online algorithms within a task, which predict each row before they see its label."""

from torch_lifelong.heads.base import Head, Run
from torch_lifelong.heads.exponential import ExponentialWeights
from torch_lifelong.heads.gradient import OnlineGradient
from torch_lifelong.heads.losses import Loss
from torch_lifelong.heads.second_order import OnlineNewton, OnlineRidge

__all__ = [
    "ExponentialWeights",
    "Head",
    "Loss",
    "OnlineGradient",
    "OnlineNewton",
    "OnlineRidge",
    "Run",
]
