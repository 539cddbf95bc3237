"""Measures of transfer, forgetting and regret. ``docs/metrics.md`` has the formulas."""

from typing import TYPE_CHECKING

from torch_lifelong.metrics import bounds
from torch_lifelong.utils.lazy import lazy_names

if TYPE_CHECKING:
    from torch_lifelong.metrics.certificate import Certificate, certify
    from torch_lifelong.metrics.guarantees import portfolio_regret, transfer_risk
    from torch_lifelong.metrics.transfer import (
        BackwardTransfer,
        FinalScore,
        Forgetting,
        ForwardTransfer,
        ScoreOnArrival,
    )

__all__ = [
    "BackwardTransfer",
    "Certificate",
    "FinalScore",
    "Forgetting",
    "ForwardTransfer",
    "ScoreOnArrival",
    "bounds",
    "certify",
    "portfolio_regret",
    "transfer_risk",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "Certificate": "certificate",
        "certify": "certificate",
        "portfolio_regret": "guarantees",
        "transfer_risk": "guarantees",
        "BackwardTransfer": "transfer",
        "FinalScore": "transfer",
        "Forgetting": "transfer",
        "ForwardTransfer": "transfer",
        "ScoreOnArrival": "transfer",
    },
)
