"""The hierarchical learner for tasks with hundreds or thousands of features.

Labels are regressed on as indicators, so summaries are exact. The slopes' covariance is in bands.
A share of it belongs to each label's mean, which a Kalman step updates once per task.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.linear import Linear
from torch_lifelong.core.mixed_model import Candidates, MixedModelPosterior, learned_rows
from torch_lifelong.core.predictor import Asked
from torch_lifelong.core.serving import Affine
from torch_lifelong.core.state.records import Records, Slot
from torch_lifelong.core.summaries import Summaries, rounded
from torch_lifelong.core.task import Label, Task
from torch_lifelong.learners.hierarchical.em import column_labels
from torch_lifelong.learners.hierarchical.population import WIDE
from torch_lifelong.numerics.bands import SIGNAL, Bands
from torch_lifelong.numerics.information import half_logdet
from torch_lifelong.numerics.linalg import cholesky, whiten
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.ridge import with_intercept
from torch_lifelong.numerics.summary import Summary, merge, summarise

# Candidates for the share of the slopes' variance that is common to all tasks with a label.
SHARES = (0.7, 0.97, 0.0)


class _Mean(NamedTuple):
    slopes: Tensor  # (shares, d)
    information: Tensor  # (shares, bands), per axis


class _Evidence(NamedTuple):
    nats: Tensor  # (shares,) of each task before it was learned


class _Prior(NamedTuple):
    moments: Moments
    bands: Bands
    means: Tensor  # (d, columns)
    covariance: Tensor  # (bands,) of tasks about the means
    mean_covariance: Tensor  # (bands,) of the means
    likelihood: Likelihood

    def standardised(self, summary: Summary) -> tuple[Tensor, Tensor]:
        """Standardise a summary. Indicators are stretched to a variance near 1, however many."""
        design, response = self.moments.standardise(summary)
        return design, response * response.shape[1] ** 0.5


class LowRankPosterior:
    """A task's slopes under a prior, with a free intercept. ``new`` adds the means' variance."""

    def __init__(self, prior: _Prior, summary: Summary | None, new: bool) -> None:
        self.prior, self.summary = prior, summary
        self.weights = pad(prior.means, (0, 0, 1, 0))
        if summary is not None:
            design, response = prior.standardised(summary)
            rows, self.centre = design[1:, 1:], design[0, 1:] / design[0, 0]
            self.variances = prior.covariance + prior.mean_covariance * new
            gain = prior.bands.times(self.variances, rows)
            factor = cholesky(gain @ rows.T)
            self.gain = whiten(factor, gain)
            self.errors = whiten(factor, response[1:] - rows @ prior.means)
            self.weights = with_intercept(design, response, prior.means + self.gain.T @ self.errors)

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        if self.prior.likelihood.is_gaussian:
            return self.scores(x)[:, 0]
        return self._linked(self.scores(x), self.variance(x) + self.prior.bands.noise)

    def affine(self) -> Affine | None:
        """Return a regression's weights. Probabilities would need a wide covariance per task."""
        prior = self.prior
        linear = Linear(prior.moments, self.weights, prior.likelihood)
        return linear.affine() if prior.likelihood.is_gaussian else None

    def contrasts(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return what steps add to a known task's scores or logits, and the variances of that."""
        bands, rows = self.prior.bands, steps * self.prior.moments.inverse_scale()
        variances = self.prior.covariance + self.prior.mean_covariance
        left = (bands.times(variances, rows) * rows).sum(1) - (rows @ self.gain.T).square().sum(1)
        unit = (
            1 if self.prior.likelihood.is_gaussian else self.weights.shape[1] ** 0.5 / bands.noise
        )
        return unit * rows @ self.weights[1:], unit**2 * bands.noise * left.clamp_min(0)

    def scores(self, x: Tensor) -> Tensor:
        """Return ``(n, columns)``."""
        return self.prior.moments.design(x) @ self.weights + self.prior.moments.mean[-1]

    def variance(self, x: Tensor) -> Tensor:
        """Return ``(n, 1)``, the variance of the scores."""
        moments, bands = self.prior.moments, self.prior.bands
        if self.summary is None:
            return torch.ones_like(x[:, :1]) * moments.variance[-1]
        rows = moments.design(x)[:, 1:] - self.centre
        before = (bands.times(self.variances, rows) * rows).sum(1, keepdim=True)
        left = (before - (rows @ self.gain.T).square().sum(1, keepdim=True)).clamp_min(0)
        return bands.noise * (left + 1 / self.summary.n_rows)

    def columns(self, asked: Asked, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``, with the intervals and quantiles that are asked."""
        scores, variance = self.scores(x), self.variance(x)
        total, is_gaussian = variance + self.prior.bands.noise, self.prior.likelihood.is_gaussian

        def interval(level: float) -> Tensor:
            reach = torch.special.ndtri(x.new_tensor([1 - level, 1 + level]) / 2)[:, None, None]
            if is_gaussian:
                return (scores + reach * total.sqrt())[..., 0]
            return self._linked(scores + reach * variance.sqrt(), total)

        return asked.columns(scores[:, 0] if is_gaussian else self._linked(scores, total), interval)

    def _linked(self, scores: Tensor, variance: Tensor) -> Tensor:
        """Apply Bayes' rule to indicators with Gaussian errors."""
        return self.prior.likelihood.mean((scores - 0.5) * scores.shape[-1] ** 0.5 / variance)


class LowRank(nn.Module):
    """The state and steps of ``Hierarchical`` on wide tasks."""

    def __init__(self) -> None:
        super().__init__()
        self.frame = Slot(Moments)
        self.bands = Slot(Bands)
        self.evidence = Slot(_Evidence)
        self.means = Records(_Mean, shared=True)
        self.summaries = Summaries()

    def solve(self, task: Task) -> tuple[LowRankPosterior, Summary]:
        """Summarise all of a task's rows, and solve it."""
        old, new = self.summaries.get(task.name), summarise(task.x, task.targets())
        if old is not None:  # earlier rows are of none of the new classes
            more = (0, len(new.origin) - len(old.origin))
            old = Summary(pad(old.origin, more), pad(old.rows, more), old.n_rows)
        summary = rounded(merge(old, new, len(new.origin) - task.x.shape[1]))
        prior = self._prior(self._moments_with(task), task.likelihood, task.classes)
        return LowRankPosterior(prior, summary, new=True), summary

    def absorb(self, task: Task, summary: Summary) -> None:
        """Keep a summary. A task that returns teaches again only when its rows have doubled."""
        moments, rows = self._moments_with(task), int(summary.n_rows)
        if rows.bit_length() > (rows - len(task)).bit_length():
            self._teach(task, moments, summary)
        self.frame.put(moments)
        self.summaries[task.name] = summary

    def relearn(self, task: Task, summary: Summary) -> None:
        """Learn a task from its summary alone."""
        task_moments = Moments.of_summary(summary, task.width, not task.likelihood.per_class)
        moments = task_moments.merge(self.frame.peek())
        self._teach(task, moments, summary)
        self.frame.put(moments)
        self.summaries[task.name] = summary

    def _teach(self, task: Task, moments: Moments, summary: Summary) -> None:
        """Update the bands, the labels' means, and the evidence for each share."""
        prior, turn = self._prior(moments, task.likelihood, task.classes), len(self.summaries)
        labels = column_labels(task.likelihood, task.classes)
        design, response = prior.standardised(summary)
        rows, response = design[1:, 1:], response[1:]
        grams = prior.bands.grams(rows)
        bands = prior.bands.refitted(grams, response, summary.n_rows - 1, turn / (turn + 1))

        means, nats = self._means(moments, bands, labels), self._nats(rows)
        covariances, mean_covariances = _variances(bands, means)
        factors = cholesky(torch.tensordot(covariances + mean_covariances, grams, 1))
        errors = response - rows @ means.slopes.permute(1, 2, 0)
        residuals = torch.cholesky_solve(errors, factors)
        nats = nats - (errors * residuals).sum((1, 2)) / (2 * bands.noise)
        nats = nats - len(labels) * factors.diagonal(dim1=1, dim2=2).log().sum(1)
        pulls = zip(mean_covariances, residuals.mT @ rows, strict=True)
        moves = torch.stack([bands.times(*pull) for pull in pulls], 1)
        inverses = torch.cholesky_inverse(cholesky(torch.tensordot(covariances, grams, 1)))
        gained = inverses.flatten(1) @ grams.flatten(1).T / bands.dimensions()
        # The axes come from each task alone, or a large mean would be all that they held.
        alone = torch.cholesky_solve(response, cholesky(torch.tensordot(bands.variances, grams, 1)))

        self.bands.put(bands.turned(bands.times(bands.variances, alone.T @ rows)))
        self.evidence.put(_Evidence(nats - nats.max()))
        updated = _Mean(means.slopes + moves, means.information + gained)
        for label, *mean in zip(labels, *updated, strict=True):
            self.means[label] = _Mean(*mean)

    def posterior(
        self, name: str | None, likelihood: Likelihood, classes: tuple[Label, ...]
    ) -> LowRankPosterior:
        """Return a known task's posterior under today's prior, or the prior itself."""
        prior = self._prior(self.frame.value, likelihood, classes)
        return LowRankPosterior(prior, None if name is None else self.summaries[name], new=False)

    def misfit(self, tasks: Sequence[Task]) -> Tensor:
        """Return each task's squared Mahalanobis distance from the prior, per row."""
        squares = [self.solve(task)[0].errors.square().sum() / len(task) for task in tasks]
        return torch.stack(squares) / self.bands.value.noise

    def information_gain(self, tasks: Sequence[Task], targets: Sequence[Task] | None) -> Tensor:
        """Return what each task tells of the means, or of the targets' labels through them."""

        def gain(*group: Task) -> Tensor:
            prior = self._prior(self.frame.value, group[0].likelihood, group[0].classes)
            parts = []
            for task in group:
                rows = prior.moments.design(task.x)[:, 1:]
                rows = rows - rows.mean(0)
                factor = cholesky(prior.bands.times(prior.covariance, rows) @ rows.T)
                parts.append(whiten(factor, rows))
            seen = torch.cat(parts)
            gram = prior.bands.times(prior.mean_covariance, seen) @ seen.T
            return prior.means.shape[1] * half_logdet(gram)

        gains = torch.stack([gain(task) for task in tasks])
        if targets is None:
            return gains
        joint = torch.stack([torch.stack([gain(task, aim) for task in tasks]) for aim in targets])
        return (gains + torch.stack([gain(target) for target in targets])[:, None] - joint).sum(0)

    def beliefs(
        self,
        candidates: Candidates,
        curvature: Tensor,
        likelihood: Likelihood,
        classes: tuple[Label, ...],
    ) -> MixedModelPosterior:
        """Return its priors and summaries. Curvatures are scaled to the noise of the indicators."""
        moments = candidates.widen(self.frame.value)
        prior = self._prior(moments, likelihood, classes)
        bands, eye = prior.bands, torch.ones_like(moments.mean[:-1]).diag()
        common = bands.variances - prior.covariance
        shared = pad(bands.times(common, eye), (1, 0, 1, 0))
        deviation = pad(bands.times(prior.covariance, eye), (1, 0, 1, 0))
        deviation[0, 0] = WIDE
        noise = bands.noise.expand(len(candidates.names))
        return MixedModelPosterior(
            moments.design(candidates.x),
            curvature / curvature.mean(),
            *learned_rows(candidates.summaries(self.summaries, moments), moments),
            noise,
            bands.noise * shared[None],
            torch.ones_like(noise)[:, None],
            bands.noise * deviation,
        )

    def _moments_with(self, task: Task) -> Moments:
        y = None if task.likelihood.per_class else task.targets()[:, 0]
        return Moments.of(task.x, y).merge(self.frame.peek())

    def _nats(self, like: Tensor) -> Tensor:
        return self.evidence.value.nats if self.evidence else like.new_zeros(len(SHARES))

    def _means(self, moments: Moments, bands: Bands, labels: tuple[str, ...]) -> _Mean:
        zeros, count = moments.mean.new_zeros, len(SHARES)
        blank = _Mean(zeros(count, moments.n_features), zeros(count, len(bands.variances)))
        means = (self.means.get(label) or blank for label in labels)
        return _Mean(*map(torch.stack, zip(*means, strict=True)))

    def _prior(
        self, moments: Moments, likelihood: Likelihood, classes: tuple[Label, ...]
    ) -> _Prior:
        variance = moments.variance[-1] + (not likelihood.is_gaussian)
        bands = self.bands.peek() or Bands.initial(moments.n_features, variance)
        if likelihood.per_class:  # the evidence takes many sparse indicators for noise
            bands = bands._replace(variances=bands.variances.clamp_min(SIGNAL / moments.n_features))
        means = self._means(moments, bands, column_labels(likelihood, classes))
        weights = self._nats(variance).softmax(0)
        covariance, mean_covariance = (weights @ part for part in _variances(bands, means))
        slopes = (weights @ means.slopes).T
        return _Prior(moments, bands, slopes, covariance, mean_covariance, likelihood)


def _variances(bands: Bands, means: _Mean) -> tuple[Tensor, Tensor]:
    """Return the tasks' variances and the means' average ones, both ``(shares, bands)``."""
    common = bands.variances * bands.noise.new_tensor(SHARES)[:, None]
    return bands.variances - common, (common / (1 + common * means.information)).mean(0)
