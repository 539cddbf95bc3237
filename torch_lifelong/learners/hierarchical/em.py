"""One step of online EM for the hierarchical learner.

Totals over all tasks are kept up without re-reading them all: a batch of b tasks out of T
replaces the share b/T of the totals. With b = T that is an exact step.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.state import Records
from torch_lifelong.core.task import Label
from torch_lifelong.learners.hierarchical.population import (
    Population,
    Residuals,
    accumulate,
    level_variance,
    marginalise,
    maximise,
    mean_posterior,
)
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.summary import Summary, compress, stack


class Member(NamedTuple):
    """A task in a batch: its summary, the labels of its columns, and its last residuals."""

    summary: Summary
    labels: tuple[str, ...]
    residuals: Residuals


def column_labels(likelihood: Likelihood, classes: tuple[Label, ...]) -> tuple[str, ...]:
    """Name a task's columns: each has its own mean, matched by this name across tasks."""
    return tuple(map(repr, classes)) if likelihood.per_class else ("",)


def label_means(
    moments: Moments, population: Population, evidence: Sequence[Summary | None]
) -> tuple[Tensor, Tensor]:
    """Return the labels' means ``(labels, p)`` and covariances ``(labels, p, p)``."""
    return mean_posterior(*moments.standardise(_stacked(moments, evidence)), population.mean_prior)


def refresh(
    moments: Moments,
    population: Population,
    members: Sequence[Member],
    evidence: Records[Summary],
    arrivals: Set[str],
    n_tasks: int,
    regression: bool,
) -> tuple[Population, dict[str, Summary], list[Member]]:
    """Re-estimate the population, and the label means and residuals of a batch of tasks.

    Args:
        moments: The moments of all rows so far.
        population: The present estimate.
        members: The batch.
        evidence: Per label, what is known of its mean; ``n_rows`` counts its tasks. Not changed.
        arrivals: The labels that have just gained a task.
        n_tasks: The number of tasks, in the batch or not.
        regression: Whether the noise is to be estimated.
    """
    labels = list(dict.fromkeys(label for member in members for label in member.labels))
    batch = stack([member.summary for member in members])
    before = Residuals(*map(torch.stack, zip(*(m.residuals for m in members), strict=True)))
    ratios = before.ratio(population.noise)
    scaled = batch._replace(rows=batch.rows * ratios.rsqrt()[:, None, None])
    design, response = moments.standardise(scaled)
    uses = _uses(members, labels, response)  # (tasks, columns, labels)
    membership = uses.sum(1)
    rows = marginalise(design, response, population.spreads[:, None])

    leader = int(population.evidence.argmax())
    old = _stacked(moments, [evidence.get(label) for label in labels])
    counts = old.n_rows + design.new_tensor([label in arrivals for label in labels])
    fresh = membership.sum(0)
    keep = (counts - fresh) / old.n_rows.clamp_min(1)
    new_design = membership.T[:, :, None, None] * rows.design[leader]
    new_response = (rows.response[leader] @ uses).permute(2, 0, 1)[..., None]
    new = torch.cat([new_design, new_response], -1).flatten(1, 2)
    kept = torch.cat(moments.standardise(old), -1) * keep.sqrt()[:, None, None]
    merged = compress(torch.cat([kept, new], 1), moments.n_features)
    means, mean_covariances = mean_posterior(
        merged[..., :-1], merged[..., -1:], population.mean_prior
    )

    population, left = accumulate(
        population,
        rows,
        means=(uses @ means).mT,
        mean_covariances=torch.tensordot(membership, mean_covariances, 1),
        columns=membership.sum(1),
        n_rows=batch.n_rows,
        ratios=ratios,
        keep=1 - len(members) / n_tasks,
    )
    levels = None
    if regression and len(members) == n_tasks:  # while the tasks are few
        design, response = moments.standardise(batch)
        levels = level_variance(design, response[..., 0] - design @ means[0], batch.n_rows)
    variance = moments.variance[-1] if regression else None
    population = maximise(population, means, mean_covariances, variance, levels)
    stored = moments.store(merged, counts)
    if regression:
        pairs = zip(members, *left, strict=True)
        members = [member._replace(residuals=Residuals(*own)) for member, *own in pairs]
    found = [Summary(stored.origin, *each) for each in zip(stored.rows, counts, strict=True)]
    return population, dict(zip(labels, found, strict=True)), list(members)


def _stacked(moments: Moments, evidence: Sequence[Summary | None]) -> Summary:
    zeros = moments.mean.new_zeros
    blank = Summary(moments.mean, zeros(1, moments.n_features + 2), zeros(()))
    return stack([summary or blank for summary in evidence])


def _uses(members: Sequence[Member], labels: list[str], response: Tensor) -> Tensor:
    position = {label: index for index, label in enumerate(labels)}
    columns, absent = response.shape[-1], len(labels)
    indices = [
        [position[label] for label in member.labels] + [absent] * (columns - len(member.labels))
        for member in members
    ]
    encoded = torch.nn.functional.one_hot(torch.tensor(indices, device=response.device), absent + 1)
    return encoded[..., :-1].to(response.dtype)
