"""The ensemble's boosted trees: those that correct the members, and those that pool all tasks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_lifelong.learners.auto import trees
from torch_lifelong.learners.auto.ensemble import (
    ERRORS,
    LOGITS,
    POOLED,
    deviation,
    task_levels,
    tree_inputs,
)
from torch_lifelong.learners.auto.outliers import target_bounds
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.trees import Forest
from torch_lifelong.numerics.batches import group_sums

ROWS_FOR_TREES = 200  # With fewer rows than this, no trees are fitted.
# Trees for a binary target start this far from the base rate toward the members' logits. They then
# replace some of what the members found, which suits sharp thresholds better than adding to it.
START_SHARE = 0.5
POOLED_RATE = 0.2  # The learning rate for new tasks: high, as those trees start from nothing.
LEAST_SHARE = 0.1  # With less weight than this, the pooled trees are not run for known tasks.
MIN_NATS = 2.0  # Trees for a binary target must cut the held-out log loss of all rows by this much.
# A task's rate has seen its held-out rows, which can gain about one nat. That is charged for each
# task, and the trees get no rates if more than this many tasks have one.
MOST_LEVELS = 24


class Correction(NamedTuple):
    """Trees that help, with the sample's out-of-fold means under them."""

    forest: Forest
    means: Tensor
    slope: Tensor | float = 1.0  # the factor on the members' logits, to which the trees add


class Trees(NamedTuple):
    """The forests that help, and the sample's out-of-fold means under them."""

    forests: dict[str, Forest]
    known: Tensor  # (n,) for known tasks, with the members
    pooled: Tensor | None  # (n,) under the POOLED trees alone
    pooled_share: Tensor  # the weight of those trees for a known task
    cap: Tensor  # these two are ``most_deviation`` and ``slope`` of ``Stack``
    slope: Tensor


def fit_trees(
    sample: Sample, mean: Tensor, variance: Tensor, is_robust: bool, tasks_differ: bool
) -> Trees:
    """Fit the forests, given the members' held-out means and variances for known tasks."""
    inputs, std = (
        tree_inputs(sample.basis, sample.base),
        deviation(sample.likelihood, mean, variance),
    )
    result = Trees({}, mean, None, mean.new_zeros(()), std.quantile(0.95), mean.new_ones(()))
    if len(mean) < ROWS_FOR_TREES or not inputs.shape[1] or sample.is_quick:
        return result
    if sample.likelihood.has_classes:
        name, correction = LOGITS, _of_logits(sample, inputs, mean)
    else:
        name, correction = (
            ERRORS,
            _of_errors(sample, inputs, mean, std.minimum(result.cap), is_robust),
        )
    if correction:
        result.forests[name], mean = correction.forest, correction.means
        result = result._replace(known=mean, slope=result.slope * correction.slope)
    # Pooled trees can help where others have found something, or where tasks differ widely.
    if not ((correction or tasks_differ) and (pooled := _of_targets(sample, inputs))):
        return result
    result.forests[POOLED] = pooled.forest
    share = _pooled_share(sample, mean, pooled.means)
    share *= share > LEAST_SHARE
    known = torch.lerp(mean, pooled.means, share)
    return result._replace(known=known, pooled=pooled.means, pooled_share=share)


def _pooled_share(sample: Sample, mean: Tensor, pooled: Tensor) -> Tensor:
    """Return the least-squares weight of the pooled trees, less its standard error."""
    middle = ((mean + pooled) / 2).clamp(0.02, 0.98 if sample.likelihood.has_classes else None)
    weighted = (pooled - mean) * sample.weights / sample.likelihood.variance(middle)
    products = weighted * (sample.plausible_y - mean)
    return ((products.sum() - products.norm()) / (weighted @ (pooled - mean) + 1e-300)).clamp(0, 1)


def _of_targets(sample: Sample, inputs: Tensor) -> Correction | None:
    """Fit trees to the rows of all tasks, and predict each row from the other folds' tasks."""
    if sample.n_tasks < 2 * trees.FOLDS:
        return None
    rates, weights = sample.y / sample.exposure, sample.weights * sample.exposure
    rates = rates.clamp(*target_bounds(rates))
    folds = sample.task_fold_ids[sample.tasks] % trees.FOLDS
    fitted = trees.boost(inputs, rates, weights / weights.mean(), folds, rate=POOLED_RATE)
    return fitted and Correction(fitted[0], fitted[1] * sample.exposure)


def _of_errors(
    sample: Sample, inputs: Tensor, mean: Tensor, std: Tensor, is_robust: bool
) -> Correction | None:
    """Fit trees to the members' errors, in standard deviations."""
    errors = (sample.plausible_y - mean) / std
    errors = errors.clamp(-6, 6) if is_robust else errors
    fitted = trees.boost(inputs, errors, sample.weights, sample.row_fold_ids % trees.FOLDS)
    return fitted and Correction(fitted[0], mean + fitted[1] * std)


def _of_logits(sample: Sample, inputs: Tensor, mean: Tensor) -> Correction | None:
    """Boost from the members' shrunken logits, and blend the result with the whole ones."""
    y, logits = sample.y, mean.logit()
    totals = group_sums(torch.stack([y, torch.ones_like(y)], 1), sample.tasks, sample.n_tasks)
    levels = task_levels(*totals.T)
    if (n_levels := int((levels >= 0).sum())) > MOST_LEVELS:
        levels, n_levels = torch.full_like(levels, -1), 0
    inputs = torch.cat([inputs, levels[sample.tasks, None]], 1)
    level = y.mean().logit(1e-4)
    start = torch.lerp(level, logits, START_SHARE)
    fitted = trees.boost(inputs, y, sample.weights, sample.row_fold_ids % trees.FOLDS, start)
    if fitted is None:
        return None
    forest, shares = fitted[0], torch.linspace(0, 1, 11).to(y)
    blends = torch.lerp(logits, start + fitted[1], shares[:, None])
    losses = binary_cross_entropy_with_logits(blends, y.expand_as(blends), reduction="none")
    losses = losses @ sample.weights
    if losses[0] - losses[best := losses.argmin()] < MIN_NATS + n_levels:
        return None
    values = shares[best] * (forest.values + (1 - START_SHARE) * level / len(forest.roots))
    slope = 1 - shares[best] * (1 - START_SHARE)
    return Correction(forest._replace(values=values), blends[best].sigmoid(), slope)
