"""Exponential weights in log space, and AdaHedge's learning rate."""

import math
from typing import NamedTuple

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


class FixedShare(NamedTuple):
    """AdaHedge over a few experts, with some weight spread evenly after each round.

    The rate is ``c / gap`` with ``c = log(experts)``. When it falls from ``a`` to ``b``, the
    weights are raised to the power ``b / a``, which costs any expert at most ``(1/b - 1/a) c``
    in mix loss, and sharing out ``alpha`` costs it ``-log(1 - alpha) / b``. Summed over rounds,
    the mix loss exceeds the best expert's by at most ``gap + paid``, and the weighted mean loss
    exceeds the mix loss by at most ``gap``.
    """

    log_weights: Tensor  # (experts,)
    gap: Tensor  # ()
    paid: Tensor  # () for sharing

    @classmethod
    def even(cls, count: int, like: Tensor) -> "FixedShare":
        """Start with equal weights, and a tiny gap in place of AdaHedge's infinite rate."""
        return cls(like.new_full((count,), -math.log(count)), *like.new_tensor([1e-9, 0.0]))

    def after(self, losses: Tensor, alpha: float) -> "FixedShare":
        """Play one round, and then share out ``alpha`` of the weight."""
        count = len(losses)
        complexity = math.log(max(count, 2))
        rate = complexity / self.gap
        gap = self.gap + mixability_gap(self.log_weights, losses, rate)
        updated = self.log_weights - rate * (losses - losses.min())
        tempered = (updated * self.gap / gap).log_softmax(0)
        shared = torch.logaddexp(tempered + math.log1p(-alpha), (gap * 0 + alpha / count).log())
        return FixedShare(shared, gap, self.paid - math.log1p(-alpha) * gap / complexity)

    def bound(self) -> Tensor:
        """Return the most by which the summed mean loss can exceed the best expert's so far."""
        return 2 * self.gap + self.paid
