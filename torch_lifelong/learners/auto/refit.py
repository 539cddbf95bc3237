"""Make a bank from a sample of tasks: weigh the candidates, add trees, and calibrate intervals."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.auto import intervals, stacking, trees
from torch_lifelong.learners.auto.bank import (
    ALONE,
    ERRORS,
    KNOWN,
    LATER,
    NEW,
    POOLED,
    Bank,
    Stack,
    deviation,
    tree_inputs,
)
from torch_lifelong.learners.auto.candidates import candidates
from torch_lifelong.learners.auto.outliers import fences_of
from torch_lifelong.learners.auto.rows import Kept
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.trees import Forest

ROWS_FOR_TREES = 200
# The rows of a backtest share one period's surprises, so they count as few, and forecasts get
# intervals that are wider by a factor, which was set on public panels.
BACKTEST_ROWS, FORECAST_WIDENING = 20, 1.15
# Trees are kept if they lower the sum of squared errors by this many times the mean square.
LEAST_GAIN = 8


def refit(
    schema: Schema, likelihood: Likelihood, tasks: Sequence[Kept], *, quick: bool = False
) -> Bank:
    """Fit a bank to some tasks' rows. The result depends on nothing else.

    A quick refit takes fewer steps, leaves rows out by a formula alone, and grows no trees.
    """
    with torch.inference_mode():  # which spares each of very many small calls some work
        bank = _weighed(Sample(schema, likelihood, tasks, quick))
    return tree_map_only(Tensor, torch.clone, bank)


def _weighed(sample: Sample) -> Bank:
    found, y, limits = candidates(sample), sample.y, _limits(sample)
    held_out = torch.stack([each.held_out for each in found.values()], -1)
    inputs, forests = tree_inputs(sample.basis, sample.base), {}
    has_trees = len(y) >= ROWS_FOR_TREES and inputs.shape[1] > 0 and not sample.is_quick
    weights, sizes = y.new_zeros(3, len(found) + 1), []
    for case, each in enumerate(held_out):
        means, (rows, rule, evidence, widening) = each[:, 0], _trial(sample, case)
        if case == NEW and has_trees and sample.n_tasks >= 2 * trees.FOLDS:
            forests[POOLED], pooled = _pooled_trees(sample, inputs)
            means = torch.cat([means, pooled[:, None]], 1)
        means = means.clamp(*limits[:2])
        judged = means[rows], y[rows], sample.weights[rows], sample.tasks[rows]
        share = stacking.simplex_weights(*judged, sample.likelihood, rule)
        weights[case, : len(share)] = share
        mean, variance = stacking.mixed(each, weights[case, :-1])
        mean = torch.lerp(mean.clamp(*limits[:2]), means[:, -1], weights[case, -1])
        if case == KNOWN:
            std = deviation(sample.likelihood, mean, variance)
            most = std.quantile(0.95)
            if has_trees and (corrected := _error_trees(sample, inputs, mean, std.minimum(most))):
                forests[ERRORS], mean = corrected
        errors = intervals.errors(y, mean, variance, limits[2])[rows]
        sizes.append(widening * intervals.error_sizes(errors, evidence))
    if not weights[NEW, -1]:
        forests.pop(POOLED, None)
    kept = {j: name for j, name in enumerate(found) if weights[:, j].any() or name == ALONE}
    stack = Stack(weights[:, [*kept, -1]], torch.stack(sizes), limits, most, sample.times.max())
    members = {name: found[name].member for name in kept.values()}
    return Bank(sample.schema, sample.likelihood, sample.basis, members, forests, stack)


def _trial(sample: Sample, case: int) -> tuple[Tensor, Callable[..., Any], float, float]:
    """Return the rows that judge a case, the rule, their worth, and a factor for intervals."""
    if case == LATER and sample.later.any():
        return sample.later, stacking.by_own_error, BACKTEST_ROWS, FORECAST_WIDENING
    rows = torch.ones_like(sample.later)
    if case != NEW and sample.folds:
        rows = torch.stack(sample.folds).any(0)
    n = int(rows.sum())
    evidence, ridge = (math.sqrt(sample.n_tasks * n), 0.0) if case == NEW else (n, 0.02)
    return rows, partial(stacking.least_squares, ridge=ridge + 2 / evidence), evidence, 1.0


def _limits(sample: Sample) -> Tensor:
    """Return ``Stack.limits``."""
    y, likelihood = sample.y, sample.likelihood
    if likelihood.has_classes:
        return y.new_tensor([1e-4, 1 - 1e-4, -math.inf])
    least = 0 if y.min() >= 0 else -math.inf
    return y.new_tensor([least, math.inf, least if likelihood.is_gaussian else -1 / 3])


def _pooled_trees(sample: Sample, inputs: Tensor) -> tuple[Forest, Tensor]:
    """Fit trees to the rows of all tasks. Also predict each from the other folds' tasks."""
    rates, weights = sample.y / sample.exposure, sample.weights * sample.exposure
    rates = rates.clamp(*fences_of(Schema(), rates[:, None]))
    folds = sample.task_lots[sample.tasks] % trees.FOLDS
    forest, found = trees.boost(inputs, rates, weights / weights.mean(), folds)
    return forest, found * sample.exposure


def _error_trees(
    sample: Sample, inputs: Tensor, mean: Tensor, std: Tensor
) -> tuple[Forest, Tensor] | None:
    """Fit trees to the standardised errors. Return them and the corrected means, if they help."""
    errors = ((sample.y - mean) / std).clamp(-6, 6)
    forest, found = trees.boost(inputs, errors, sample.weights, sample.row_lots % trees.FOLDS)
    gain = 1 - (errors - found).square().mean() / errors.square().mean()
    return (forest, mean + found * std) if gain * len(errors) > LEAST_GAIN else None
