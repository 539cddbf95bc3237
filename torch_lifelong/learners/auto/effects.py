"""The effect of a change of inputs on a task's scores, under the ensemble's mixed models."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_lifelong.core.contrasts import Changes
from torch_lifelong.core.schema import MISSING, Schema
from torch_lifelong.learners.auto import solving
from torch_lifelong.learners.auto.ensemble import ALONE, KNOWN, Ensemble, TaskPosteriors
from torch_lifelong.learners.auto.heads import Posterior
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.rows import TaskRows

N_ROWS = 16  # The number of a task's rows over which its effects are averaged.


def spread_rows(task: TaskRows, schema: Schema) -> Tensor:
    """Return ``(N_ROWS, d)`` of a task's rows, spread evenly over its sorted rows."""
    x = task.in_order(schema).x
    return x[(2 * torch.arange(N_ROWS, device=x.device) + 1) * len(x) // (2 * N_ROWS)]


def between_two_values(changes: Changes, x: Tensor) -> tuple[Changes, Tensor]:
    """Turn a step in a column with two values, in the rows ``x``, into the change between them.

    The rows say nothing of a slope at either value. Also return each step's share of its change.
    """
    low, high = x.where(x != MISSING, torch.inf).amin(0), x.where(x != MISSING, -torch.inf).amax(0)
    has_two = ((x == low) | (x == high) | (x == MISSING)).all(0) & (high > low)
    steps = changes.ends[:, 1] - changes.ends[:, 0]
    is_turned = (steps != 0) & (changes.kept == 1) & has_two
    ends = torch.stack([low, high]).where(is_turned[:, None], changes.ends)
    shares = (steps / (high - low)).where(is_turned, 1.0).prod(1)
    return changes._replace(kept=changes.kept * ~is_turned, ends=ends), shares


def contrasts(ensemble: Ensemble, tasks: Sequence[TaskRows], changes: Changes) -> Tensor:
    """Return ``(2, tasks, changes)``: the means and variances of the rises in the tasks' scores."""
    rows = torch.stack([spread_rows(task, ensemble.schema) for task in tasks])
    rises = rows.new_empty(2, len(tasks), len(changes.ends))
    for indices, heads in solving.solve(ensemble, tasks):
        for column, (kept, ends) in enumerate(zip(changes.kept, changes.ends, strict=True)):
            x = (rows[indices, :, None] * kept + ends).flatten(1, 2)
            rises[:, indices, column] = torch.stack(contrast(ensemble, heads, x))
    return rises


def contrast(ensemble: Ensemble, posteriors: TaskPosteriors, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean rise ``(B,)`` within adjacent pairs of rows ``(B, 2n, d)``, and its variance.

    The members' errors are taken as fully correlated, and their disagreement adds to the variance.
    """
    times = ensemble.schema.column("time", x, ensemble.regime)
    base = ensemble.basis(x, posteriors.parents[:, :1].expand_as(times), times, posteriors.knots)
    pairs = zip(ensemble.members.values(), posteriors.by_member, strict=True)
    rises = [_rise(*pair, base, ensemble.likelihood.is_gaussian) for pair in pairs]
    means, deviations = torch.stack(rises, -1)
    weights = ensemble.stack.weights[KNOWN, :-1] / ensemble.stack.weights[KNOWN, :-1].sum()
    if ALONE in ensemble.members:
        alone = torch.cat([weights[1:] * 0, weights.new_ones(1)])
        weights = torch.lerp(weights, alone, posteriors.unlike)
    mean = (means * weights).sum(-1)
    between = ((means - mean[..., None]).square() * weights).sum(-1)
    return mean, (deviations * weights).sum(-1).square() + between


def _rise(member: Member, posterior: Posterior, base: Tensor, is_gaussian: bool) -> Tensor:
    """Return ``(2, B)``: one member's mean rise and its standard deviation."""
    p, z = member.columns(base)
    values = member.scores(p, z, posterior)[0]
    slopes = torch.ones_like(values)
    if is_gaussian:  # effects are in the target's units, even for a member that is in logs
        values = member.predict(p, z, slopes, posterior)[..., 0]
        centre, scale = member.units[:2]
        slopes = slopes * scale if member.link.is_identity else values - centre
    p, z = p * slopes[..., None], z * slopes[..., None]
    p, z, rises = ((rows[:, 1::2] - rows[:, ::2]).mean(1, True) for rows in (p, z, values))
    return torch.stack([rises, member.scores(p, z, posterior)[1].sqrt()])[..., 0]
