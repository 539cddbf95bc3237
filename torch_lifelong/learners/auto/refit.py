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
from torch_lifelong.learners.auto import corrections, intervals, stacking
from torch_lifelong.learners.auto.basis import Basis
from torch_lifelong.learners.auto.candidates import candidates
from torch_lifelong.learners.auto.ensemble import (
    ALONE,
    ERRORS,
    KNOWN,
    LATER,
    LOGITS,
    NEW,
    POOLED,
    Ensemble,
    Stack,
    deviation,
    inflated,
    tree_inputs,
)
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.auto.sample import Sample

ROWS_FOR_TREES = 200  # With fewer rows than this, no trees are fitted.
WIDE_DIFFERENCE = (
    1.5  # Tasks differ widely if a new one's errors are this many times a known one's.
)
RARE_COUNT = 0.1  # Rows with a lower mean do not calibrate intervals, which they would narrow.
BACKTEST_ROWS = 20  # The effective rows of a backtest: few, as they share one period's shocks.
FORECAST_WIDENING = 1.15  # The factor on the width of forecast intervals, set on public panels.
MOST_OPTIMISM = 2.0  # The greatest such factor for the effects of many levels.


def refit(
    schema: Schema,
    likelihood: Likelihood,
    tasks: Sequence[TaskRows],
    *,
    quick: bool = False,
    others: Sequence[TaskRows] = (),
) -> Ensemble:
    """Fit an ensemble to some tasks' rows. The result depends on nothing else.

    A quick refit has no trees and no interactions.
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
    weights, sizes = y.new_zeros(3, len(fitted) + 1), y.new_zeros(3, len(intervals.LEVELS))
    forests, slope = {}, y.new_ones(())
    for case, moments in enumerate(held_out):
        if case == LATER and not sample.later.any():
            weights[LATER], sizes[LATER] = weights[KNOWN], sizes[KNOWN]
            continue
        rows, rule, evidence, widening = _validation(sample, case)
        means = moments[:, 0]
        # Trees can help new tasks where they help known ones, or where tasks differ widely.
        is_tried = case == NEW and has_trees and (bool(forests) or _tasks_differ(y, held_out))
        if is_tried and (pooled := corrections.for_new_tasks(sample, inputs)):
            forests[POOLED] = pooled.forest
            means = torch.cat([means, pooled.means[:, None]], 1)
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
            if has_trees and sample.likelihood.has_classes:
                if trees := corrections.of_logits(sample, inputs, mean):
                    forests[LOGITS], mean, slope = trees
            elif has_trees and (
                trees := corrections.of_errors(sample, inputs, mean, std.minimum(cap), is_robust)
            ):
                forests[ERRORS], mean, _ = trees
        if sample.likelihood.name == "count" and (rows & (mean > RARE_COUNT)).any():
            rows = rows & (mean > RARE_COUNT)
        errors = intervals.errors(y, mean, variance, limits[2])[rows]
        if case != NEW:  # A known task's noise is judged from rows that have set their levels.
            widening *= min(max(sample.optimism, 1), MOST_OPTIMISM)
        sizes[case] = widening * intervals.error_sizes(errors, evidence)
    if not weights[NEW, -1]:
        forests.pop(POOLED, None)
    kept = {j: name for j, name in enumerate(fitted) if weights[:, j].any() or name == ALONE}
    stack = Stack(weights[:, [*kept, -1]], sizes, limits, cap, sample.times.max(), slope)
    basis, members = _narrowed(sample.basis, {name: fitted[name].member for name in kept.values()})
    return Ensemble(sample.schema, sample.likelihood, basis, members, forests, stack)


def _validation(sample: Sample, case: int) -> tuple[Tensor, Callable[..., Any], float, float]:
    """Return a case's rows, its stacking rule, its effective rows and its factor on intervals."""
    if case == LATER:
        return sample.later, stacking.by_own_error, BACKTEST_ROWS, FORECAST_WIDENING
    rows, n = torch.ones_like(sample.later), len(sample.y)
    evidence, ridge = (math.sqrt(sample.n_tasks * n), 0.0) if case == NEW else (n, 0.02)
    return rows, partial(stacking.least_squares, ridge=ridge + 2 / evidence), evidence, 1.0


def _tasks_differ(y: Tensor, held_out: Tensor) -> bool:
    """Tell whether the best member's errors are much larger for new tasks than for known ones."""
    errors = (held_out[:, :, 0] - y[:, None]).abs().sum(1).amin(1)
    return bool(errors[NEW] > WIDE_DIFFERENCE * errors[KNOWN])


def _limits(sample: Sample) -> Tensor:
    """Return the least and greatest prediction, and the floor for ``intervals``."""
    y, likelihood = sample.y, sample.likelihood
    if likelihood.has_classes:
        return y.new_tensor([1e-4, 1 - 1e-4, -math.inf])
    least = 0 if y.min() >= 0 else -math.inf
    return y.new_tensor([least, math.inf, least if likelihood.is_gaussian else -1 / 3])


def _narrowed(basis: Basis, members: dict[str, Member]) -> tuple[Basis, dict[str, Member]]:
    """Drop the curves that no member reads, so that predictions need not compute them."""
    is_read = torch.zeros_like(next(iter(members.values())).bounds[0], dtype=torch.bool)
    for member in members.values():
        is_read[torch.cat([member.shared, member.own], 1)] = True
        is_read[:-1] |= member.curve != 0
    basis, columns = basis.narrowed(is_read[:-1])
    return basis, {name: member.on_columns(columns) for name, member in members.items()}
