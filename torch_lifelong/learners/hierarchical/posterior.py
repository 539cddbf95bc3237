"""One task's Gaussian posterior under the hierarchical learner's prior."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Bernoulli, Likelihood
from torch_lifelong.core.linear import Linear
from torch_lifelong.core.predictor import Asked, BatchPredictor, OneModel, Predictor
from torch_lifelong.core.serving import Affine
from torch_lifelong.core.summaries import or_blank
from torch_lifelong.learners.hierarchical.population import (
    TYPICAL_NOISE_ROWS,
    Population,
    Residuals,
    marginalise,
    mean_posterior,
)
from torch_lifelong.numerics.batches import by_row
from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.summary import Summary, stack
from torch_lifelong.utils.random import RandomStream

NOISE_STEPS = 4


class Prior(NamedTuple):
    """Weights ``N(mean, noise * (covariance + mean_covariance))`` on the standardised design."""

    moments: Moments
    mean: Tensor  # (p, columns)
    covariance: Tensor  # (p, p) of tasks about the mean
    mean_covariance: Tensor  # (p, p) of the mean itself
    noise: Tensor
    likelihood: Likelihood

    @classmethod
    def of(
        cls,
        moments: Moments,
        population: Population,
        evidence: Sequence[Summary | None],
        likelihood: Likelihood,
    ) -> "Prior":
        """Return the population's prior, given the evidence on the mean of each column."""
        design, response = moments.standardise(stack(or_blank(evidence, moments)))
        means, mean_covariances = mean_posterior(design, response, population.mean_prior)
        covariance, noise = population.covariance(), population.noise
        return cls(moments, means.T, covariance, mean_covariances.mean(0), noise, likelihood)

    def no_residuals(self) -> Residuals:
        """Return the residuals of no rows, which leave a task the typical noise."""
        return Residuals(torch.zeros_like(self.noise), torch.zeros_like(self.noise))

    def for_newcomer(self) -> "Prior":
        """Return the prior of a task that is not part of the mean, so that both errors add up."""
        return self._replace(
            covariance=self.covariance + self.mean_covariance,
            mean_covariance=torch.zeros_like(self.mean_covariance),
        )


class Posterior:
    """A prior, conditioned on a task's summary if there is one; or on each of a batch's.

    Args:
        prior: What is believed of all tasks.
        summary: The task's rows.
        residuals: Its last ones, which set its noise.
    """

    def __init__(self, prior: Prior, summary: Summary | None, residuals: Residuals) -> None:
        self.prior, self.dof = prior, residuals.freedom
        self.ratio = residuals.ratio(prior.noise)
        if summary is None:
            self.standardised, self.n_rows = (prior.covariance[:0], prior.mean[:0]), prior.noise * 0
        else:
            self.standardised, self.n_rows = prior.moments.standardise(summary), summary.n_rows
        design, response = (
            part * self.ratio.rsqrt()[..., None, None] for part in self.standardised
        )
        self.rows = marginalise(design, response, prior.covariance)
        self.gain = self.rows.design @ prior.covariance
        errors = self.rows.response - self.rows.design @ prior.mean
        self.weights = prior.mean + self.gain.mT @ errors

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        design, likelihood = self.prior.moments.design(x), self.prior.likelihood
        scores = design @ self.weights + self.prior.moments.mean[-1]
        if isinstance(likelihood, Bernoulli):
            return _mean_chance(scores, self.variance(design))
        return likelihood.mean(scores)

    def columns(self, asked: Asked, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``, with the intervals and quantiles that are asked."""
        design, likelihood = self.prior.moments.design(x), self.prior.likelihood
        scores = design @ self.weights + self.prior.moments.mean[-1]
        variance = self.variance(design)
        if likelihood.is_gaussian:
            mean, variance = scores[..., 0], self.prior.noise * (self.ratio[..., None] + variance)
        else:
            mean = _mean_chance(scores, variance)

        def interval(level: float) -> Tensor:
            half = (self._n_deviations(level)[..., None] * variance.sqrt())[..., None]
            return likelihood.mean(torch.stack([scores - half, scores + half]))

        return asked.columns(mean, interval)

    def affine(self) -> Affine:
        """Return the weights; for yes or no, with their covariance."""
        prior = self.prior
        affine = Linear(prior.moments, self.weights, prior.likelihood).affine()
        if not isinstance(prior.likelihood, Bernoulli):
            return affine
        unseen = torch.ones_like(prior.covariance[0]).diag() - self.gain.T @ self.rows.design
        deviation = prior.covariance - self.gain.T @ self.gain
        return affine._replace(covariance=deviation + unseen @ prior.mean_covariance @ unseen.T)

    def contrasts(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return what steps add to the scores, and the variances of that."""
        design = pad(steps * self.prior.moments.inverse_scale(), (1, 0))
        return design @ self.weights, self.prior.noise * self.variance(design)

    def drawn_scores(self, x: Tensor, draws: RandomStream) -> Tensor:
        """Score rows ``(n, d)`` by one draw of the weights. The prior must be a newcomer's."""
        covariance = self.prior.covariance
        root = cholesky(covariance - self.gain.T @ self.gain, 1e-10 * covariance.diagonal())
        deviations = self.prior.noise.sqrt() * root @ draws.normal(*self.weights.shape)
        return self.prior.moments.design(x) @ (self.weights + deviations)

    def residuals(self) -> Residuals:
        """Return what the weights leave of a regression task."""
        design, response = self.standardised
        dof = (self.n_rows - (self.gain * self.rows.design).sum((-2, -1))).clamp_min(0)
        return Residuals((response - design @ self.weights).square().sum((-2, -1)), dof)

    def variance(self, design: Tensor) -> Tensor:
        """Return ``(n,)``, the variance of each row's score over the typical noise."""
        seen = design @ self.gain.mT
        unseen = design - seen @ self.rows.design
        deviation = (design @ self.prior.covariance * design).sum(-1) - seen.square().sum(-1)
        return (deviation + (unseen @ self.prior.mean_covariance * unseen).sum(-1)).clamp_min(0)

    def freedom(self) -> Tensor:
        """Return the degrees of freedom of a regression task's intervals."""
        most = self.prior.moments.n_rows
        return (self.dof + TYPICAL_NOISE_ROWS).where(self.n_rows > 0, most).clamp_max(most)

    def _n_deviations(self, level: float) -> Tensor:
        """Return the half width of each task's intervals, in standard deviations."""
        from scipy.special import ndtri, stdtrit  # slow to import

        if not self.prior.likelihood.is_gaussian:
            return torch.full_like(self.n_rows, float(ndtri((1 + level) / 2)))
        dof = self.freedom()
        return dof.new_tensor(stdtrit(dof.numpy(force=True), (1 + level) / 2))


def _mean_chance(scores: Tensor, variance: Tensor) -> Tensor:
    """Average the sigmoid over the posterior, by MacKay's probit approximation."""
    return (scores[..., 0] * (1 + math.pi / 8 * variance).rsqrt()).sigmoid()


def stacked_predictor(
    prior: Prior, summaries: Summary, residuals: Residuals, asked: Asked
) -> BatchPredictor:
    """Return the predictor of stacked tasks, with the intervals and quantiles that are asked."""

    def predictor(tasks: Tensor | int) -> Predictor:
        task_residuals = Residuals(*(field[tasks] for field in residuals))
        posterior = Posterior(prior, summaries.select(tasks), task_residuals)
        return partial(posterior.columns, asked) if asked else posterior

    if len(summaries.n_rows) == 1:
        return OneModel(predictor(0))
    return partial(by_row, lambda tasks, x: predictor(tasks)(x))


def own_residuals(prior: Prior, summary: Summary, batched: bool = False) -> Residuals:
    """Find a task's own noise, by a few rounds of fitting with the last estimate.

    In a batch, a task that has settled waits for the others. Under ``torch.vmap`` or on a GPU,
    ``batched`` takes all the rounds, and so needs no value.
    """
    residuals = Residuals(*torch.zeros_like(summary.n_rows).expand(2, *summary.n_rows.shape))
    going = torch.ones_like(summary.n_rows, dtype=torch.bool)
    for _ in range(NOISE_STEPS if prior.likelihood.is_gaussian else 0):
        new = Posterior(prior, summary, residuals).residuals()
        rising = new.ratio(prior.noise) >= 1.5 * residuals.ratio(prior.noise)
        residuals = Residuals(*(a.where(going, b) for a, b in zip(new, residuals, strict=True)))
        going = going & rising
        if not batched and not going.any():
            break
    return residuals
