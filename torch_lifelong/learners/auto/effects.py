"""The effect of a change of inputs on a task's predictions, averaged over the task's rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_lifelong.core.contrasts import Changes, link
from torch_lifelong.core.predictor import Asked
from torch_lifelong.core.schema import MISSING, Schema
from torch_lifelong.learners.auto import solving
from torch_lifelong.learners.auto.classes import ClassPosteriors, Fitted, ensembles_of
from torch_lifelong.learners.auto.ensemble import ALONE, KNOWN, Ensemble, TaskPosteriors
from torch_lifelong.learners.auto.heads import Posterior
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.rows import TaskRows

# The rows over which a task's effects are averaged: as many as keep the pairs of predictions for
# all tasks and changes under ``PAIRS``, within these bounds.
FEWEST_ROWS, MOST_ROWS, PAIRS = 16, 1024, 2**17


def contrasts(
    fitted: Fitted, tasks: Sequence[TaskRows], changes: Changes, seen: Tensor, n_tasks: int
) -> Tensor:
    """Return the means and variances ``(2, rows, changes)`` of the rises in the tasks' scores.

    There is a row for each task, or for each class of each task. The means are those of the
    predictions. The variances add up the members' posterior variance, the square of the trees'
    share, which has no posterior, and the error of averaging over only some of a task's rows.

    Args:
        fitted: The ensemble.
        tasks: The tasks that are asked about.
        changes: The changes of inputs.
        seen: ``(n, d)`` rows of all tasks, which show the values that each column takes.
        n_tasks: The number of tasks that the learner has.
    """
    parts = ensembles_of(fitted)
    bare = [part._replace(forests={}) for part in parts]
    without_trees = bare[0] if isinstance(fitted, Ensemble) else fitted._replace(by_class=bare)
    most = min(max(PAIRS // (n_tasks * len(changes.ends)), FEWEST_ROWS), MOST_ROWS)
    values = [_values(seen, parts[0].basis.outlier_bounds, at) for at in range(seen.shape[1])]
    results: dict[int, Tensor] = {}
    for indices, heads, _ in solving.solve(fitted, tasks):
        sizes = seen.new_tensor([len(tasks[index].y) for index in indices])[:, None]
        n = min(int(sizes.max()), most)
        rows = torch.stack([_spread_rows(tasks[index], fitted.schema, n) for index in indices])
        real = (torch.arange(n, device=seen.device) < sizes).to(seen)
        by_class = heads.by_class if isinstance(heads, ClassPosteriors) else [heads]
        columns = []
        for kept, ends in zip(changes.kept, changes.ends, strict=True):
            x, lengths = _pairs(rows, kept, ends, changes.typical, values)
            weights = real / (real * lengths).sum(1, True)
            rises = _rises(fitted, heads, x)
            mean = (weights[..., None] * rises).sum(1)
            errors = weights[..., None] * (rises - lengths[..., None] * mean[:, None])
            variance = errors.square().sum(1) * (1 - n / sizes).clamp_min(0)
            if any(part.forests for part in parts):
                plain = (weights[..., None] * _rises(without_trees, heads, x)).sum(1)
                variance += (mean - plain).square()
            pairs = zip(parts, by_class, strict=True)
            variance[:, : len(parts)] += torch.stack([_variance(*p, x, weights) for p in pairs], 1)
            columns.append(torch.stack([mean, variance], 1))
        results.update(zip(indices, torch.stack(columns, -1), strict=True))
    return torch.cat([results[index] for index in range(len(tasks))], 1)


def _spread_rows(task: TaskRows, schema: Schema, n: int) -> Tensor:
    """Return ``(n, d)`` rows, spread evenly over a task's. If it has fewer, the last repeats."""
    x = task.in_order(schema).x
    places = (2 * torch.arange(n, device=x.device) + 1) * max(len(x), n) // (2 * n)
    return x[places.clamp_max(len(x) - 1)]


def _values(seen: Tensor, bounds: Tensor, column: int) -> Tensor:
    """Return a column's distinct values in order, without errors of entry if two others remain."""
    values = seen[:, column].unique()
    values = values[values != MISSING]
    usual = values[(values >= bounds[0, column]) & (values <= bounds[1, column])]
    return usual if len(usual) > 1 else values


def _pairs(
    rows: Tensor, kept: Tensor, ends: Tensor, typical: Tensor, values: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return rows before and after a change ``(B, 2n, d)``, and each pair's length in changes.

    A number moves between values that it has taken. The fit says nothing of other values, such as
    half a holiday, and its curves may run either way there.
    """
    x, lengths = rows[:, :, None] * kept + ends, torch.ones_like(rows[..., 0])
    at = int((ends[1] - ends[0]).abs().argmax())
    if kept[at] and len(taken := values[at]) > 1:
        middle = rows[..., at].where(rows[..., at] != MISSING, typical[at])
        low, high = _around(taken, middle, ends[:, at])
        x[..., at], lengths = torch.stack([low, high], -1), (high - low) / (ends[1] - ends[0])[at]
    return x.flatten(1, 2), lengths


def _around(values: Tensor, middle: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest of some sorted values that are at least a step down, and a step up."""
    # A step that would leave the range is not taken. If it stopped at the end, that one value
    # would count for many rows, and a holiday on the first day would pass for a trend.
    low, high = middle + steps[0], middle + steps[1]
    has_room = (low >= values[0]) | (high <= values[-1])
    low = low.where((low >= values[0]) | ~has_room, middle)
    high = high.where((high <= values[-1]) | ~has_room, middle)
    below, above = torch.searchsorted(values, low, right=True) - 1, torch.searchsorted(values, high)
    return values[below.clamp(0, len(values) - 2)], values[above.clamp(1, len(values) - 1)]


def _rises(fitted: Fitted, heads: TaskPosteriors | ClassPosteriors, x: Tensor) -> Tensor:
    """Return ``(B, n, classes)``: the rise in the score within adjacent pairs of rows."""
    predictions = fitted.predict(x, heads, Asked())  # type: ignore[arg-type]
    if isinstance(fitted, Ensemble):
        scores = link(fitted.likelihood, predictions)[..., None]
    else:  # Only the differences between classes mean anything.
        scores = predictions.log() - predictions.log().mean(-1, True)
    return scores[:, 1::2] - scores[:, ::2]


def _variance(ensemble: Ensemble, posteriors: TaskPosteriors, x: Tensor, shares: Tensor) -> Tensor:
    """Return the variance ``(B,)`` of the members' rises in pairs of rows, summed by ``shares``.

    The members' errors are taken as fully correlated, and their disagreement adds to the variance.
    """
    times = ensemble.schema.column("time", x, ensemble.regime)
    base = ensemble.basis(x, posteriors.parents[:, :1].expand_as(times), times, posteriors.knots)
    pairs = zip(ensemble.members.values(), posteriors.by_member, strict=True)
    signed = torch.stack([-shares, shares], -1).flatten(1)
    rises = [_rise(*pair, base, signed, ensemble.likelihood.is_gaussian) for pair in pairs]
    means, deviations = torch.stack(rises, -1)
    weights = ensemble.stack.weights[KNOWN, :-1] / ensemble.stack.weights[KNOWN, :-1].sum()
    if ALONE in ensemble.members:
        alone = torch.cat([weights[1:] * 0, weights.new_ones(1)])
        weights = torch.lerp(weights, alone, posteriors.unlike)
    mean = (means * weights).sum(-1)
    between = ((means - mean[..., None]).square() * weights).sum(-1)
    return (deviations * weights).sum(-1).square() + between


def _rise(
    member: Member, posterior: Posterior, base: Tensor, signed: Tensor, is_gaussian: bool
) -> Tensor:
    """Return ``(2, B)``: the mean and standard deviation of a signed sum of a member's scores."""
    p, z = member.columns(base)
    values = member.scores(p, z, posterior)[0]
    slopes = torch.ones_like(values)
    if is_gaussian:  # effects are in the target's units, even for a member that is in logs
        values = member.predict(p, z, slopes, posterior)[..., 0]
        centre, scale = member.units[:2]
        slopes = slopes * scale if member.link.is_identity else values - centre
    p, z = ((signed * slopes)[:, None] @ columns for columns in (p, z))
    return torch.stack([(signed * values).sum(1), member.scores(p, z, posterior)[1][:, 0].sqrt()])
