"""The ensemble's boosted trees: those that correct known tasks, and those for new tasks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_lifelong.learners.auto import trees
from torch_lifelong.learners.auto.ensemble import task_levels
from torch_lifelong.learners.auto.outliers import target_bounds
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.trees import Forest
from torch_lifelong.numerics.batches import group_sums

# Trees for a binary target start this far from the base rate toward the members' logits. They then
# replace some of what the members found, which suits sharp thresholds better than adding to it.
START_SHARE = 0.5
POOLED_RATE = 0.2  # The learning rate for new tasks: high, as those trees start from nothing.
MIN_NATS = 2.0  # Those trees are kept if they cut the held-out log loss of all rows by this much.


class Correction(NamedTuple):
    """Trees that help, with the sample's out-of-fold means under them."""

    forest: Forest
    means: Tensor
    slope: Tensor | None = None  # the factor on the members' logits, to which the trees add


def for_new_tasks(sample: Sample, inputs: Tensor) -> Correction | None:
    """Fit trees to the rows of all tasks, and predict each row from the other folds' tasks."""
    if sample.n_tasks < 2 * trees.FOLDS:
        return None
    rates, weights = sample.y / sample.exposure, sample.weights * sample.exposure
    rates = rates.clamp(*target_bounds(rates))
    folds = sample.task_fold_ids[sample.tasks] % trees.FOLDS
    fitted = trees.boost(inputs, rates, weights / weights.mean(), folds, rate=POOLED_RATE)
    return fitted and Correction(fitted[0], fitted[1] * sample.exposure)


def of_errors(
    sample: Sample, inputs: Tensor, mean: Tensor, std: Tensor, is_robust: bool
) -> Correction | None:
    """Fit trees to the members' errors, in standard deviations."""
    errors = (sample.y.clamp(*sample.target_bounds) - mean) / std
    errors = errors.clamp(-6, 6) if is_robust else errors
    fitted = trees.boost(inputs, errors, sample.weights, sample.row_fold_ids % trees.FOLDS)
    return fitted and Correction(fitted[0], mean + fitted[1] * std)


def of_logits(sample: Sample, inputs: Tensor, mean: Tensor) -> Correction | None:
    """Boost from the members' shrunken logits, and blend the result with the whole ones."""
    y, logits = sample.y, mean.logit()
    totals = group_sums(torch.stack([y, torch.ones_like(y)], 1), sample.tasks, sample.n_tasks)
    inputs = torch.cat([inputs, task_levels(*totals.T)[sample.tasks, None]], 1)
    level = y.mean().logit(1e-4)
    start = torch.lerp(level, logits, START_SHARE)
    fitted = trees.boost(inputs, y, sample.weights, sample.row_fold_ids % trees.FOLDS, start)
    if fitted is None:
        return None
    forest, shares = fitted[0], torch.linspace(0, 1, 11).to(y)
    blends = torch.lerp(logits, start + fitted[1], shares[:, None])
    losses = binary_cross_entropy_with_logits(blends, y.expand_as(blends), reduction="none")
    losses = losses @ sample.weights
    if losses[0] - losses[best := losses.argmin()] < MIN_NATS:
        return None
    values = shares[best] * (forest.values + (1 - START_SHARE) * level / len(forest.roots))
    slope = 1 - shares[best] * (1 - START_SHARE)
    return Correction(forest._replace(values=values), blends[best].sigmoid(), slope)
