"""Measures of transfer and forgetting, as torchmetrics. ``docs/metrics.md`` has the formulas."""

from torch_lifelong.metrics.transfer import (
    BackwardTransfer,
    FinalScore,
    Forgetting,
    ForwardTransfer,
    ScoreOnArrival,
)

__all__ = ["BackwardTransfer", "FinalScore", "Forgetting", "ForwardTransfer", "ScoreOnArrival"]
