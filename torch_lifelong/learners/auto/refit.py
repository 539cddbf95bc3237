"""Fitting an ensemble to a sample: weigh the candidates, add trees, and calibrate intervals."""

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
from torch_lifelong.learners.auto.candidates import candidates
from torch_lifelong.learners.auto.ensemble import (
    ALONE,
    ERRORS,
    KNOWN,
    LATER,
    NEW,
    POOLED,
    Ensemble,
    Stack,
    deviation,
    inflated,
    tree_inputs,
)
from torch_lifelong.learners.auto.outliers import target_bounds
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.trees import Forest

ROWS_FOR_TREES = 200  # With fewer rows than this, no trees are fitted.
BACKTEST_ROWS = 20  # The effective rows of a backtest: few, as they share one period's shocks.
FORECAST_WIDENING = 1.15  # The factor on the width of forecast intervals, set on public panels.
MOST_OPTIMISM = 2.0  # The greatest such factor for the effects of many levels.
MIN_TREE_GAIN = 8  # Error trees must cut the sum of squares by this many mean squared errors.


def refit(
    schema: Schema,
    likelihood: Likelihood,
    tasks: Sequence[TaskRows],
    *,
    quick: bool = False,
    others: Sequence[TaskRows] = (),
) -> Ensemble:
    """Fit an ensemble to some tasks' rows. The result depends on nothing else.

    A quick refit takes fewer steps, uses leave-one-out in place of row folds, and has no trees.
    The ``others`` are the rows that were not drawn, which only levels and texts are fitted to.
    """
    with torch.inference_mode():  # which lowers the overhead of the many small tensor operations
        ensemble = _stacked(Sample(schema, likelihood, tasks, quick, others))
    return tree_map_only(Tensor, torch.clone, ensemble)


def _stacked(sample: Sample) -> Ensemble:
    """Fit the candidates, and choose their weights and the intervals' sizes for each case."""
    fitted, y, limits = candidates(sample), sample.y, _limits(sample)
    held_out = torch.stack([candidate.held_out for candidate in fitted.values()], -1)
    held_out = inflated(held_out, sample.inflation)
    is_robust = next(iter(fitted.values())).member.link.is_robust
    inputs = tree_inputs(sample.basis, sample.base)
    has_trees = len(y) >= ROWS_FOR_TREES and inputs.shape[1] > 0 and not sample.is_quick
    weights = y.new_zeros(3, len(fitted) + 1)
    forests, sizes = {}, []
    for case, moments in enumerate(held_out):
        rows, rule, evidence, widening = _validation(sample, case)
        means = moments[:, 0]
        if case == NEW and has_trees and sample.n_tasks >= 2 * trees.FOLDS:
            forests[POOLED], pooled = _pooled_trees(sample, inputs)
            means = torch.cat([means, pooled[:, None]], 1)
        means = means.clamp(*limits[:2])
        scored = means[rows], y[rows], sample.weights[rows], sample.tasks[rows]
        weights[case, : means.shape[1]] = stacking.simplex_weights(
            *scored, sample.likelihood, rule, is_robust
        )
        mean, variance = stacking.mixed(moments, weights[case, :-1], is_robust)
        mean = torch.lerp(mean.clamp(*limits[:2]), means[:, -1], weights[case, -1])
        if case == KNOWN:
            std = deviation(sample.likelihood, mean, variance)
            cap = std.quantile(0.95)
            corrected = has_trees and _error_trees(
                sample, inputs, mean, std.minimum(cap), is_robust
            )
            if corrected:
                forests[ERRORS], mean = corrected
        errors = intervals.errors(y, mean, variance, limits[2])[rows]
        if case != NEW:  # A known task's noise is judged from rows that have set their levels.
            widening *= min(max(sample.optimism, 1), MOST_OPTIMISM)
        sizes.append(widening * intervals.error_sizes(errors, evidence))
    if not weights[NEW, -1]:
        forests.pop(POOLED, None)
    kept = {j: name for j, name in enumerate(fitted) if weights[:, j].any() or name == ALONE}
    stack = Stack(weights[:, [*kept, -1]], torch.stack(sizes), limits, cap, sample.times.max())
    members = {name: fitted[name].member for name in kept.values()}
    return Ensemble(sample.schema, sample.likelihood, sample.basis, members, forests, stack)


def _validation(sample: Sample, case: int) -> tuple[Tensor, Callable[..., Any], float, float]:
    """Return a case's rows, its stacking rule, its effective rows and its factor on intervals."""
    if case == LATER and sample.later.any():
        return sample.later, stacking.by_own_error, BACKTEST_ROWS, FORECAST_WIDENING
    rows = torch.ones_like(sample.later)
    if case != NEW and sample.folds:
        rows = torch.stack(sample.folds).any(0)
    n = int(rows.sum())
    evidence, ridge = (math.sqrt(sample.n_tasks * n), 0.0) if case == NEW else (n, 0.02)
    return rows, partial(stacking.least_squares, ridge=ridge + 2 / evidence), evidence, 1.0


def _limits(sample: Sample) -> Tensor:
    """Return the least and greatest prediction, and the floor for ``intervals``."""
    y, likelihood = sample.y, sample.likelihood
    if likelihood.has_classes:
        return y.new_tensor([1e-4, 1 - 1e-4, -math.inf])
    least = 0 if y.min() >= 0 else -math.inf
    return y.new_tensor([least, math.inf, least if likelihood.is_gaussian else -1 / 3])


def _pooled_trees(sample: Sample, inputs: Tensor) -> tuple[Forest, Tensor]:
    """Fit trees to the rows of all tasks. Also predict each row from the other folds' tasks."""
    rates, weights = sample.y / sample.exposure, sample.weights * sample.exposure
    rates = rates.clamp(*target_bounds(rates))
    folds = sample.task_fold_ids[sample.tasks] % trees.FOLDS
    forest, held_out = trees.boost(inputs, rates, weights / weights.mean(), folds)
    return forest, held_out * sample.exposure


def _error_trees(
    sample: Sample, inputs: Tensor, mean: Tensor, std: Tensor, is_robust: bool
) -> tuple[Forest, Tensor] | None:
    """Fit trees to the standardised errors. Return them and the corrected means, if they help."""
    errors = (sample.y.clamp(*sample.target_bounds) - mean) / std
    if is_robust and not sample.likelihood.has_classes:  # A rare label is no outlier.
        errors = errors.clamp(-6, 6)
    folds = sample.row_fold_ids % trees.FOLDS
    forest, held_out = trees.boost(inputs, errors, sample.weights, folds)
    gain = 1 - (errors - held_out).square().mean() / errors.square().mean()
    return (forest, mean + held_out * std) if gain * len(errors) > MIN_TREE_GAIN else None
