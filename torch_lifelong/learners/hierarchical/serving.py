"""The predictive variances of frozen regression tasks, in NumPy, whose calls cost least.

What the prior gives all tasks is held once. A task adds a matrix no larger than its summary.
"""

import math
from collections.abc import Sequence

import numpy as np

from torch_lifelong.learners.hierarchical.low_rank import LowRankPosterior
from torch_lifelong.learners.hierarchical.posterior import Posterior
from torch_lifelong.numerics.bands import SIZES


class FullSpread:
    """The variances of ``Posterior.columns``, for posteriors under one prior."""

    def __init__(self, posteriors: Sequence[Posterior]) -> None:
        prior = posteriors[0].prior
        self.noise = float(prior.noise)
        self.covariance = prior.covariance.numpy(force=True)
        self.mean_covariance = prior.mean_covariance.numpy(force=True)
        self.rows = [posterior.rows.design.numpy(force=True).copy() for posterior in posteriors]
        self.ratios = [float(posterior.ratio) for posterior in posteriors]
        self.freedoms = [float(posterior.freedom()) for posterior in posteriors]

    def __call__(self, task: int, design: np.ndarray) -> tuple[float, float]:
        """Return the variance of a row's target, and its degrees of freedom."""
        rows, prior = self.rows[task], self.covariance.dot(design)
        seen = rows.dot(prior)  # On small arrays, ``dot`` takes half the time of ``@``.
        unseen = design - seen.dot(rows)
        variance = design.dot(prior) - seen.dot(seen) + unseen.dot(self.mean_covariance).dot(unseen)
        return self.noise * (self.ratios[task] + max(variance, 0)), self.freedoms[task]


class LowRankSpread:
    """The variances of ``LowRankPosterior.columns``, for known tasks and, last, a new one."""

    def __init__(self, posteriors: Sequence[LowRankPosterior]) -> None:
        *known, new = posteriors
        bands = new.prior.bands
        self.noise, self.axes = float(bands.noise), bands.axes.numpy(force=True)
        self.new_variance = float(new.prior.moments.variance[-1])
        self.variances = [task.variances.numpy(force=True) for task in known]
        self.centres = [task.centre.numpy(force=True) for task in known]
        self.gains = [task.gain.numpy(force=True) for task in known]
        self.n_rows = [float(task.summary.n_rows) for task in known if task.summary]

    def __call__(self, task: int, design: np.ndarray) -> tuple[float, float]:
        """Return the variance of a row's target, which is normal."""
        if task == len(self.gains):
            return self.noise + self.new_variance, math.inf
        row, variances = design[1:] - self.centres[task], self.variances[task]
        along, seen = self.axes @ row, self.gains[task] @ row
        prior = (
            variances[-1] * (row @ row) + (variances[:-1] - variances[-1]).repeat(SIZES) @ along**2
        )
        return self.noise * (1 + max(prior - seen @ seen, 0) + 1 / self.n_rows[task]), math.inf
