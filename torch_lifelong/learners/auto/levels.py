"""Categories with many levels, as random effects that are crossed with the tasks.

Each level's shrunken effect takes the place of its code, and the members treat that as a number.
A row of the sample gets the effect that the other folds' rows give its level, so that the members
learn how far such an effect can be trusted for a row that it has not seen.
"""

from typing import NamedTuple

import torch
from numpy.random import default_rng
from torch import Tensor

from torch_lifelong.core.schema import MISSING, Schema
from torch_lifelong.numerics.batches import group_sums
from torch_lifelong.numerics.linalg import cholesky

SWEEPS = 8  # The rounds of fitting each factor's effects to what the others leave.
FOLDS = 10
RATIOS = (0.01, 1e4)  # The bounds on the noise variance over that of a factor's effects.


class Levels(NamedTuple):
    """The fitted levels of some columns."""

    codes: Tensor  # (groups, levels) sorted, and padded with infinity
    effects: Tensor  # (groups, levels)
    x: Tensor  # the sample's rows, with out-of-fold effects in place of their codes
    optimism: float  # the ratio of the errors out of fold to those with all rows' effects


def crossed_effects(schema: Schema, x: Tensor, y: Tensor, tasks: Tensor) -> Levels:
    """Fit the effects of the levels in the columns ``schema.groups``, by backfitting."""
    codes, indices = zip(*(x[:, j].unique(return_inverse=True) for j in schema.groups), strict=True)
    factors, y = [tasks, *indices], (y - y.mean()) / y.std(correction=0).clamp_min(1e-300)
    features = schema.features(x).where(x != MISSING, 0.0)
    features = (features - features.mean(0)) / features.std(0, correction=0).clamp_min(1e-12)
    ridge = cholesky(features.T @ features, 10.0)
    fits, ratios = y.new_zeros(1 + len(factors), len(y)), y.new_ones(len(factors))
    for _ in range(SWEEPS):
        rest = y - fits[1:].sum(0)
        slopes = torch.cholesky_solve((features.T @ rest)[:, None], ridge)[:, 0]
        fits[0] = rest.mean() + features @ slopes
        for at, factor in enumerate(factors):
            rest = y - fits.sum(0) + fits[1 + at]
            sums, counts = _totals(rest, factor).T
            effects = sums / (counts + ratios[at])
            fits[1 + at] = effects[factor]
            # MacKay's step for the ratio of the two variances.
            dof = (counts / (counts + ratios[at])).sum()
            noise = (rest - fits[1 + at]).square().sum() / (len(y) - dof).clamp_min(1)
            ratios[at] = (noise * dof / effects.square().sum().clamp_min(1e-300)).clamp(*RATIOS)

    folds = tasks.new_tensor(default_rng(1).permutation(len(y)) % FOLDS)
    all_codes = x.new_full((len(codes), max(map(len, codes))), torch.inf)
    all_effects, x = torch.zeros_like(all_codes), x.clone()
    for at, (column, index) in enumerate(zip(schema.groups, indices, strict=True)):
        rest, ratio = y - fits.sum(0) + fits[2 + at], ratios[1 + at]
        totals, cells = _totals(rest, index), index * FOLDS + folds
        sums, counts = (totals[index] - _totals(rest, cells)[cells]).T
        x[:, column] = sums / (counts + ratio)
        all_codes[at, : len(totals)] = codes[at]
        all_effects[at, : len(totals)] = totals[:, 0] / (totals[:, 1] + ratio)
    errors = y - fits.sum(0)
    held_out = errors + fits[2:].sum(0) - x[:, list(schema.groups)].sum(1)
    return Levels(all_codes, all_effects, x, float(held_out.norm() / errors.norm().clamp_min(1e-9)))


def _totals(values: Tensor, groups: Tensor) -> Tensor:
    """Return ``(groups, 2)``: each group's sum of values, and its number of them."""
    both = torch.stack([values, torch.ones_like(values)], 1)
    return group_sums(both, groups, int(groups.max()) + 1)


def with_effects(x: Tensor, columns: Tensor, codes: Tensor, effects: Tensor) -> Tensor:
    """Replace the codes in some columns of rows ``(..., d)`` by their effects; a new one by 0."""
    for column, known, effect in zip(columns.split(1), codes, effects, strict=True):
        given = x.index_select(-1, column)
        if torch.compiler.is_exporting():  # ONNX has no sorted search.
            values = (given == known).to(x) @ effect[:, None]
        else:
            at = torch.searchsorted(known, given).clamp_max(len(known) - 1)
            values = effect[at] * (known[at] == given)
        x = values.where(torch.arange(x.shape[-1], device=x.device) == column, x)
    return x
