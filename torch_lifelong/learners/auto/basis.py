"""The columns that all members of the bank draw on, as one refit placed them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.schema import MISSING, Schema
from torch_lifelong.learners.auto import drift

COSINES, MOST_CURVES, QUANTILES = 10, 16, 16
MOST_PARENTS, SHARED_KNOTS, OWN_KNOTS = 200, 32, 24
# Times that so many rows share get shocks of their own. Otherwise two processes mimic those
# shocks, by huge weights that cancel, and then forecast wildly.
CROWD, MOST_MOMENTS = 4, 160
# The column of all other parents. If no row has one, it keeps the variance between parents.
OTHER = -1


class Parts(NamedTuple):
    """Which of the basis's columns are what. Column 0 is the constant."""

    linear: range
    curves: range  # ``COSINES`` for each curved column
    parents: range
    seasons: range
    shared_time: range  # three processes of equal width
    own_time: range
    moments: range


class Basis(NamedTuple):
    """Maps rows to standardised columns, cosines of them, groups, seasons and processes in time."""

    used: Tensor  # (k,) the columns of x that are features, and not constant
    is_time: Tensor  # (k,)
    sources: Tensor  # (k,) equal for the indicators of one category
    varies: Tensor  # (k,) whether a column varies within tasks
    fences: Tensor  # (2, d) beyond which a cell is taken for a slip
    mean_weight: Tensor
    units: Tensor  # (2, k) the mean and the standard deviation
    curved: Tensor  # (c,) positions among the used columns
    quantiles: Tensor  # (c, QUANTILES + 1) of those, standardised
    logarithms: Tensor  # (3, c) where one starts, its mean, and its scale or 0 if it is not skewed
    parents: Tensor  # (g,) codes, of which the last is ``OTHER``
    clock: Tensor  # (3,) the first time, the span and the memory of shocks; or none
    knots: Tensor
    no_knots: Tensor  # zeros, in place of a new task's own
    frequencies: Tensor
    moments: (
        Tensor  # the latest times, if there are more than knots, and last infinity for new ones
    )

    @classmethod
    def fit(
        cls, schema: Schema, x: Tensor, times: Tensor, tasks: Tensor, values: Tensor, fences: Tensor
    ) -> "Basis":
        """Place the columns for rows that come task by task. ``values`` show any seasons."""
        d, is_given = x.shape[1], x != MISSING
        x = x.where(is_given, x.sum(0) / is_given.sum(0).clamp_min(1))
        time, *roles = (None if each is None else each % d for each in schema.roles)
        sources = [*range(-1, len(schema.sources) - d - 1, -1), *schema.sources]
        moving = (x.amax(0) - x.amin(0) > 1e-12 * x.abs().amax(0)).tolist()
        used = tasks.new_tensor([j for j in range(d) if moving[j] and j not in roles])
        ordered = x[:, used].sort(0).values
        mean = ordered.mean(0)
        std = (ordered - mean).square().mean(0).sqrt()
        std = std.where(std > 0, 1.0)
        ordered = (ordered - mean) / std
        distinct = (ordered.diff(dim=0) > 0).sum(0) + 1
        curved = (distinct > 2).nonzero()[:, 0]
        ranks = torch.linspace(0, len(x) - 1, QUANTILES + 1, device=x.device).round().long()
        quantiles = ordered[ranks][:, curved].T
        low, middle, high = quantiles[:, [1, QUANTILES // 2, -2]].T
        skewed = (high - middle > 1.7 * (middle - low)) & (used[curved] != _or(time))
        # Where a log-normal with these quantiles starts, as standardising has hidden zero.
        floors = (low * high - middle.square()) / (low + high - 2 * middle).clamp_min(1e-9)
        lowest = quantiles[:, 0]
        floors = floors.minimum(
            lowest - (0.003 * (high - lowest)).clamp_min(0.02 * (middle == lowest) + 1e-6)
        )
        logs = (ordered[:, curved] - floors).log()
        inside = tasks.diff() == 0
        changes = (x[:, used].diff(dim=0) != 0) & inside[:, None]

        codes, counts = schema.column("parent", x, 0).unique(return_counts=True)
        codes = codes[counts.argsort(descending=True, stable=True)]
        codes = codes[codes != 0][:MOST_PARENTS]
        clock = knots = no_knots = frequencies = moments = times[:0]
        first, span = times.min(), times.max() - times.min()
        if span > 0:
            times = (times - first) / span
            most = min(int(tasks.bincount().max()), len(times.unique()))
            memory = drift.typical_step(times) ** 0.5 / 2
            clock = times.new_tensor([float(first), float(span), memory])
            no_knots = times.new_zeros(min(most + 1, OWN_KNOTS) + 1)
            knots = drift.knots_of(times, min(len(times.unique()) + 1, SHARED_KNOTS))
            frequencies = drift.find_seasons(times, tasks, values)
            if SHARED_KNOTS <= len(distinct := times.unique()) <= len(times) / CROWD:
                moments = torch.cat([distinct[-MOST_MOMENTS:], times.new_tensor([math.inf])])
        return cls(
            used,
            used == _or(time),
            tasks.new_tensor(sources)[used],
            changes.any(0) | ~inside.any(),
            fences,
            schema.column("weight", x).mean().clamp_min(1e-300),
            torch.stack([mean, std]),
            curved,
            quantiles,
            torch.stack(
                [floors, logs.mean(0), skewed / (logs - logs.mean(0)).square().mean(0).sqrt()]
            ),
            torch.cat([codes, torch.full_like(codes[:1], OTHER)]),
            clock,
            knots,
            no_knots,
            frequencies,
            moments,
        )

    @property
    def n_knots(self) -> int:
        """How many a task has."""
        return len(self.no_knots)

    def parts(self) -> Parts:
        """Say where each kind of column is."""
        widths = [len(self.used), len(self.curved) * (COSINES + 1), len(self.parents)]
        widths += [
            2 * len(self.frequencies),
            3 * len(self.knots),
            3 * self.n_knots,
            len(self.moments),
        ]
        ends = [1 + sum(widths[:index]) for index in range(len(widths) + 1)]
        return Parts(*map(range, ends, ends[1:]))

    def widened(self, positions: Tensor, width: int) -> "Basis":
        """Return the same basis for wider rows, in which its columns lie at ``positions``."""
        fences = self.fences.new_tensor([[-math.inf], [math.inf]]).expand(-1, width)
        return self._replace(
            used=positions[self.used], fences=fences.index_copy(1, positions, self.fences)
        )

    def own_knots(self, times: Tensor) -> Tensor:
        """Return the knots ``(B, m)`` of tasks whose rows have these times ``(B, n)``."""
        if not (len(self.clock) and times.shape[1]):
            return times.new_zeros(len(times), self.n_knots)
        return drift.knots_of((times - self.clock[0]) / self.clock[1], self.n_knots - 1)

    def flattened(self, base: Tensor, seen: Tensor) -> Tensor:
        """Return the columns with curves that are flat beyond the range of some rows."""
        parts, lines = self.parts(), 1 + self.curved
        curves = self._curves(base[..., lines].clamp(*seen[:, lines].aminmax(dim=0)))
        curves[..., :: COSINES + 1] = base[
            ..., parts.curves.start : parts.curves.stop : COSINES + 1
        ]
        return torch.cat(
            [base[..., : parts.curves.start], curves, base[..., parts.curves.stop :]], -1
        )

    def __call__(self, x: Tensor, parents: Tensor, times: Tensor, knots: Tensor) -> Tensor:
        """Return ``(B, n, columns)`` for rows ``(B, n, d)``, with their parents and times."""
        given = x[..., self.used]
        linear = ((given - self.units[0]) / self.units[1]).where(given != MISSING, 0.0)
        found = [torch.ones_like(times)[..., None], linear, self._curves(linear[..., self.curved])]
        parents = parents.where((parents[..., None] == self.parents).any(-1), OTHER)
        found.append((parents[..., None] == self.parents).to(x))
        if self.clock.shape[0]:
            times, memory = (times - self.clock[0]) / self.clock[1], self.clock[2]
            found.append(drift.seasons(times, self.frequencies))
            found += [drift.processes(times, each, memory) for each in (self.knots, knots)]
            hits = (times[..., None] - self.moments).abs() < 1e-9
            is_new = ~hits.any(-1, keepdim=True) & (times[..., None] > self.moments[:1].sum())
            found.append((hits | is_new & self.moments.isinf()).to(x))
        return torch.cat(found, -1)

    def _curves(self, values: Tensor) -> Tensor:
        """Return a logarithm and cosines of each, on a scale halfway between rank and value."""
        starts, steps = self.quantiles[:, :-1], self.quantiles.diff(dim=1)
        moved = values[..., None] - starts
        # Tied quantiles are passed halfway at the tie itself.
        ramps = torch.where(steps > 0, moved / steps.clamp_min(1e-300), moved * 1e9 + 0.5)
        share = (steps / steps.sum(1, keepdim=True) + 1 / QUANTILES) / 2
        scale = (ramps.clamp(0, 1) * share).sum(-1, keepdim=True)
        order = torch.arange(1, COSINES + 1, device=values.device).to(values)
        floors, centres, scales = self.logarithms
        logs = (
            (values - floors).maximum((self.quantiles[:, 0] - floors) / 2).log() - centres
        ) * scales
        cosines = (math.pi * scale * order).cos() * order**-1.3
        return torch.cat([logs[..., None], cosines], -1).flatten(-2)


def _or(index: int | None) -> int:
    return -1 if index is None else index
