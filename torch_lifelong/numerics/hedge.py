"""Exponential weights in log space, and AdaHedge's learning rate."""

import torch
from torch import Tensor


def mixability_gap(log_weights: Tensor, losses: Tensor, rate: Tensor) -> Tensor:
    """Return the weighted mean loss less the mix loss, for one round.

    A ``rate`` of zero stands for the infinite rate that AdaHedge starts with.
    """
    excess = losses - losses.min()
    mix = -(log_weights - rate * excess).logsumexp(0) / rate
    return (log_weights.exp() @ excess - torch.where(rate > 0, mix, 0.0)).clamp_min(0)


def adaptive_rate(gap: Tensor, complexity: float, totals: Tensor) -> Tensor:
    """Return ``complexity / gap`` (de Rooij et al., 2014); zero while the gap is only rounding."""
    return torch.where(gap > 1e-13 * totals.abs().max() + 1e-200, complexity / gap, 0.0)


def effective_size(log_weights: Tensor) -> Tensor:
    """Return the effective number of candidates under normalised weights."""
    return (-(2 * log_weights).logsumexp(0)).exp()
