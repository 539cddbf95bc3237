"""One task's Gaussian posterior under the hierarchical learner's prior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.linear import link
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.population import TYPICAL_NOISE_ROWS, Residuals, marginalise
from torch_lifelong.numerics.seeds import Draws
from torch_lifelong.numerics.summary import Summary
from torch_lifelong.tasks.task import Kind

NOISE_STEPS = 4


class Prior(NamedTuple):
    """Weights ``N(mean, noise * (spread + doubt))`` in a frame."""

    frame: Frame
    mean: Tensor  # (p, columns)
    spread: Tensor  # (p, p) of tasks about the mean
    doubt: Tensor  # (p, p) of the mean itself
    noise: Tensor
    kind: Kind | None

    def for_newcomer(self) -> "Prior":
        """Return the prior of a task that is not part of the mean, so that both errors add up."""
        return self._replace(spread=self.spread + self.doubt, doubt=torch.zeros_like(self.doubt))


class Posterior:
    """A prior, conditioned on a task's summary if there is one.

    Args:
        prior: What is believed of all tasks.
        summary: The task's rows.
        residuals: Its last ones, which set its noise.
    """

    def __init__(self, prior: Prior, summary: Summary | None, residuals: Residuals) -> None:
        self.prior, self.freedom = prior, residuals.freedom
        self.ratio = residuals.ratio(prior.noise)
        if summary is None:
            self.placed, self.n_rows = (prior.spread[:0], prior.mean[:0]), prior.noise * 0
        else:
            self.placed, self.n_rows = prior.frame.place(summary), summary.n_rows
        design, response = (part * self.ratio.rsqrt() for part in self.placed)
        self.rows = marginalise(design, response, prior.spread)
        self.gain = self.rows.design @ prior.spread
        self.weights = prior.mean + self.gain.T @ (
            self.rows.response - self.rows.design @ prior.mean
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        design = self.prior.frame.design(x)
        scores = design @ self.weights + self.prior.frame.mean[-1]
        if self.prior.kind == "binary":
            # MacKay's probit approximation averages the sigmoid over the posterior.
            scores = scores * (1 + math.pi / 8 * self.variance(design)[:, None]).rsqrt()
        return link(scores, self.prior.kind)

    def drawn_scores(self, x: Tensor, draws: Draws) -> Tensor:
        """Score rows ``(n, d)`` by one draw of the weights. The prior must be a newcomer's."""
        spread = self.prior.spread
        root = cholesky(spread - self.gain.T @ self.gain, 1e-10 * spread.diagonal())
        deviations = self.prior.noise.sqrt() * root @ draws.normal(*self.weights.shape)
        return self.prior.frame.design(x) @ (self.weights + deviations)

    def residuals(self) -> Residuals:
        """Return what the weights leave of a regression task."""
        design, response = self.placed
        freedom = (self.n_rows - (self.gain * self.rows.design).sum()).clamp_min(0)
        return Residuals((response - design @ self.weights).square().sum(), freedom)

    def variance(self, design: Tensor) -> Tensor:
        """Return ``(n,)``, the variance of each row's score over the typical noise."""
        seen = design @ self.gain.T
        unseen = design - seen @ self.rows.design
        own = (design @ self.prior.spread * design).sum(1) - seen.square().sum(1)
        return (own + (unseen @ self.prior.doubt * unseen).sum(1)).clamp_min(0)

    def interval(self, x: Tensor, level: float) -> Tensor:
        """Return ``(2, n)``, the ends of a central interval for each row."""
        from scipy.special import ndtri, stdtrit  # slow to import

        frame, design = self.prior.frame, self.prior.frame.design(x)
        scores = design @ self.weights + frame.mean[-1]
        variance = self.variance(design)
        if self.prior.kind == "regression":
            variance = self.prior.noise * (self.ratio + variance)
            trusted = self.freedom + TYPICAL_NOISE_ROWS if self.n_rows else frame.n_rows
            quantile = stdtrit(float(trusted.clamp_max(frame.n_rows)), (1 + level) / 2)
        else:
            quantile = ndtri((1 + level) / 2)
        half = float(quantile) * variance.sqrt()[:, None]
        return link(torch.stack([scores - half, scores + half]), self.prior.kind)


def no_residuals(prior: Prior) -> Residuals:
    """Return the residuals of no rows, which leave a task the typical noise."""
    return Residuals(torch.zeros_like(prior.noise), torch.zeros_like(prior.noise))


def own_residuals(prior: Prior, summary: Summary, batched: bool = False) -> Residuals:
    """Find a regression task's own noise, by a few rounds of fitting with the last estimate.

    Under ``torch.vmap``, ``batched`` makes a task that has settled wait for the others.
    """
    residuals, going = no_residuals(prior), torch.ones_like(prior.noise, dtype=torch.bool)
    for _ in range(NOISE_STEPS):
        new = Posterior(prior, summary, residuals).residuals()
        rising = new.ratio(prior.noise) >= 1.5 * residuals.ratio(prior.noise)
        residuals = Residuals(*(a.where(going, b) for a, b in zip(new, residuals, strict=True)))
        going = going & rising
        if not batched and not going:
            break
    return residuals
