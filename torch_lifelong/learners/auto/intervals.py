"""Intervals from a mean and a variance, calibrated on out-of-fold predictions.

An error is measured in predicted standard deviations. For a target that cannot be negative it is
first made symmetric by a cube root, which is close to exact for a gamma distribution (Wilson and
Hilferty, 1931), and changes nothing where the deviation is small beside the mean.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np
import scipy
import torch
from torch import Tensor

NORMAL_SIZES = np.linspace(0, 4, 17)  # Half-widths of normal intervals, in standard deviations.
# Their coverages, at which error quantiles are kept.
LEVELS = np.array([2 * NormalDist().cdf(size) - 1 for size in NORMAL_SIZES])
PRIOR_ROWS = 10  # The weight, in rows, of the prior that errors follow Student's t distribution.


def errors(y: Tensor, mean: Tensor, variance: Tensor, floor: Tensor) -> Tensor:
    """Standardise errors. ``floor`` is where the cube root starts, or minus infinity for none."""
    std = variance.clamp_min(1e-300).sqrt()
    above, ratio = _shape(mean, std, floor)
    root = ((y - floor).clamp_min(0) / above) ** (1 / 3)
    return torch.where(ratio > 1e-4, (root - 1) * 3 / ratio + _skew(ratio), (y - mean) / std)


def ends(size: Tensor, mean: Tensor, variance: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest target whose error has at most this size."""
    std = variance.clamp_min(1e-300).sqrt()
    above, ratio = _shape(mean, std, floor)
    both = torch.stack([-size, size])
    root = (1 + (both - _skew(ratio)) * ratio / 3).clamp_min(0)
    lower, upper = torch.where(ratio > 1e-4, floor + above * root**3, mean + both * std)
    return lower, upper


def _shape(mean: Tensor, std: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean's height above the floor, and the coefficient of variation."""
    above = (mean - floor).maximum(std / 10)
    return above, std / above


def _skew(ratio: Tensor) -> Tensor:
    return ratio.clamp_max(1.5) / 3


def error_sizes(standardised: Tensor, evidence: float) -> Tensor:
    """Return the quantiles of the absolute errors at ``LEVELS``.

    They are shrunk toward those of Student's t, the more so the fewer the effective rows,
    ``evidence``. Beyond the largest error, they grow in proportion to the normal's quantiles.
    """
    n = len(standardised)
    student = standardised.new_tensor(scipy.special.stdtrit(max(n - 1, 2), (1 + LEVELS) / 2))
    if n < 2:
        return student
    levels = np.minimum(LEVELS, n / (n + 1))
    ranks = student.new_tensor(((n + 1) * levels - 1).clip(0) / (n - 1)).clamp_max(1)
    growth = student.new_tensor(NORMAL_SIZES / scipy.special.ndtri((1 + levels) / 2).clip(1e-9))
    observed = standardised.abs().quantile(ranks) * growth
    return torch.lerp(student, observed, evidence / (evidence + PRIOR_ROWS))


def normal_size(level: float) -> float:
    """Return the half-width of a central normal interval, in standard deviations."""
    return -NormalDist().inv_cdf((1 - level) / 2)


@lru_cache(256)
def place_of(level: float) -> tuple[int, float]:
    """Return the position of the one of ``LEVELS`` below a level, and its share of the next."""
    place = float(normal_size(level) / NORMAL_SIZES[1])
    below = min(int(place), len(LEVELS) - 2)
    return below, place - below


def at_level(sizes: Tensor, level: float) -> Tensor:
    """Interpolate error sizes ``(..., LEVELS)`` at one level."""
    below, share = place_of(level)
    return torch.lerp(sizes[..., below], sizes[..., below + 1], share)
