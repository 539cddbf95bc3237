"""One task's Gaussian posterior under the hierarchical learner's prior."""

import math

import torch
from torch import Tensor

from torch_lifelong.learners.linear import link
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.population import marginalise
from torch_lifelong.numerics.summary import Summary
from torch_lifelong.tasks.task import Kind

# In an interval, the common noise counts as this many rows beside the task's own residuals.
COMMON_NOISE_ROWS = 10.0


class Posterior:
    """Weights ``N(mean, noise * spread)``, conditioned on a task's summary if there is one.

    Args:
        frame: The frame that the prior is in.
        summary: The task's rows.
        mean: ``(p, columns)``.
        spread: ``(p, p)``.
        doubt: ``(p, p)``, the covariance of ``mean`` itself, if it is not part of ``spread``.
        noise: The common noise variance.
        kind: The kind of task.
    """

    def __init__(
        self,
        frame: Frame,
        summary: Summary | None,
        mean: Tensor,
        spread: Tensor,
        doubt: Tensor | None,
        noise: Tensor,
        kind: Kind | None,
    ) -> None:
        self.frame, self.spread, self.doubt, self.noise = frame, spread, doubt, noise
        self.kind = kind
        if summary is None:
            self.placed, self.n_rows = (spread[:0], mean[:0]), frame.n_rows * 0
        else:
            self.placed, self.n_rows = frame.place(summary), summary.n_rows
        self.rows = marginalise(*self.placed, spread)
        self.gain = self.rows.design @ spread
        self.weights = mean + self.gain.T @ (self.rows.response - self.rows.design @ mean)

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        design = self.frame.design(x)
        scores = design @ self.weights + self.frame.mean[-1]
        if self.kind == "binary":
            # MacKay's probit approximation averages the sigmoid over the posterior.
            scores = scores * (1 + math.pi / 8 * self.variance(design)[:, None]).rsqrt()
        return link(scores, self.kind)

    def variance(self, design: Tensor) -> Tensor:
        """Return ``(n,)``, the variance of each row's score over the noise."""
        seen = design @ self.gain.T
        variance = (design @ self.spread * design).sum(1) - seen.square().sum(1)
        if self.doubt is not None:
            unseen = design - seen @ self.rows.design
            variance = variance + (unseen @ self.doubt * unseen).sum(1)
        return variance.clamp_min(0)

    def interval(self, x: Tensor, level: float) -> Tensor:
        """Return ``(2, n)``, the ends of a central interval for each row."""
        from scipy.special import ndtri, stdtrit  # slow to import

        design = self.frame.design(x)
        scores = design @ self.weights + self.frame.mean[-1]
        variance = self.variance(design)
        if self.kind == "regression":
            own_design, own_response = self.placed
            freedom = self.n_rows - (self.gain * self.rows.design).sum()
            squares = (own_response - own_design @ self.weights).square().sum()
            noise = (squares + COMMON_NOISE_ROWS * self.noise) / (freedom + COMMON_NOISE_ROWS)
            variance = noise + self.noise * variance
            trusted = freedom + COMMON_NOISE_ROWS if self.n_rows else self.frame.n_rows
            quantile = stdtrit(float(trusted.clamp_max(self.frame.n_rows)), (1 + level) / 2)
        else:
            quantile = ndtri((1 + level) / 2)
        half = float(quantile) * variance.sqrt()[:, None]
        return link(torch.stack([scores - half, scores + half]), self.kind)
