"""A learner's posterior for candidate tasks, as the mixed model in which labels are valued."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.probes import Probes
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.state.records import Records
from torch_lifelong.core.summaries import or_blank
from torch_lifelong.core.task import Task
from torch_lifelong.numerics.logistic import row_curvature
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.summary import Summary

# ``with_curves`` adds at most this many cosines in all, and for one feature.
CURVE_COLUMNS, COSINES = 12, 6
CURVED_WIDTH = 32  # A wider design gets none: its far rows are not far in any one feature.
CURVED_VALUES = 5  # A feature needs this many distinct values to get a curve.
CURVE_VARIANCE = 0.5  # The prior variance of all the curves' sum, over the dispersion.


class Candidates(NamedTuple):
    """Tasks, known or new, and their unlabelled rows, which lie one task after another."""

    names: list[str]
    x: Tensor
    sizes: list[int]
    probes: Probes | None = None  # labels that the first tasks show, and that are not learned
    schema: Schema = Task.schema  # read only while the learner has learned nothing

    def widen(self, moments: Moments) -> Moments:
        """Give the features that have not yet varied their variance here, so that they count."""
        squares = (self.x - moments.mean[:-1]).square().mean(0)
        variance = squares.where(moments.inverse_scale() == 0, moments.variance[:-1])
        return moments._replace(variance=torch.cat([variance, moments.variance[-1:]]))

    def curvature(self, learner: Learner[Any]) -> Tensor:
        """Return ``(n,)``: the curvature of each row's loss at the learner's prediction."""
        if not learner.likelihood.has_classes:
            return self.x.new_ones(len(self.x))
        xs, shown = self.x.split(self.sizes), self.probes.tasks if self.probes else []
        chances = [learner.solve(task).predict(x) for task, x in zip(shown, xs, strict=False)]
        curvatures = {index: _curvature(values) for index, values in enumerate(chances)}
        is_known = learner.knows(self.names)
        rest = [index for index in range(len(shown), len(xs)) if self.sizes[index]]
        if known := [index for index in rest if is_known[index]]:
            chances = learner.predict_many([self.names[i] for i in known], [xs[i] for i in known])
            curvatures.update(zip(known, map(_curvature, chances), strict=True))
        if new := [index for index in rest if not is_known[index]]:  # These all have one model.
            joined = _curvature(learner.predict(None, torch.cat([xs[index] for index in new])))
            curvatures.update(zip(new, joined.split([self.sizes[i] for i in new]), strict=True))
        return torch.cat([curvatures[index] for index in sorted(curvatures)])

    def summaries(self, records: Records[Summary], moments: Moments) -> list[Summary]:
        """Return each task's summary. A new task gets a summary of no rows."""
        return or_blank(map(records.get, self.names), moments)


class MixedModelPosterior(NamedTuple):
    """A linear mixed model: task ``t`` has the weights ``sum_a loadings[t, a] shared_a + own_t``.

    It holds the priors, and the rows that they are conditioned on. A design's first column is the
    intercept's. Precisions are relative to a task's ``dispersion``.
    """

    design: Tensor  # (n, p) of the unlabelled rows
    curvature: Tensor  # (n,) the precision that each one's label is expected to have
    learned: Tensor  # (m, p) rows whose Gram matrix is the precision that labels have given
    heights: list[int]  # how many of those each task has
    n_rows: Tensor  # (T,) how many labelled rows they stand for
    dispersion: Tensor  # (T,) the noise variance, or 1 where an error is a deviance
    shared: Tensor  # (k, p, p) the covariance of each shared vector
    loadings: Tensor  # (T, k)
    own: Tensor  # (p, p) the covariance of a task's own deviation
    n_columns: int = 1  # of scores, which are all equally uncertain
    dof: float = math.inf  # how many tasks the prior on ``own`` is worth
    has_whole_rows: bool = False  # whether ``learned`` is rows of the design, each times a factor

    @classmethod
    def initial(cls, candidates: Candidates) -> "MixedModelPosterior":
        """Return the model before any label, in which tasks are alike and the noise is small."""
        x, ones = candidates.x, candidates.x.new_ones(len(candidates.names))
        design = Moments.of(x).design(x)
        variances = pad(x.new_full(x.shape[1:], 0.5 / max(x.shape[1], 1)), (1, 0), value=0.5)
        priors = 8 * variances.diag()[None], ones[:, None], variances.diag()
        return cls(
            design,
            design[:, 0],
            design[:0],
            [0] * len(ones),
            0 * ones,
            ones,
            *priors,
            has_whole_rows=True,
        )

    def with_curves(self) -> "MixedModelPosterior":
        """Add a shared smooth curve in each number, as cosines of its rank.

        A straight line is best measured at its ends, and those rows say nothing of any bend.
        """
        if self.design.shape[1] > CURVED_WIDTH:
            return self
        factors = self.learned[:, :1]
        x = torch.cat([self.design, self.learned / factors.where(factors > 0, 1.0)]).T[1:].float()
        ordered = x.sort().values.contiguous()
        is_curved = (ordered.diff() > 0).sum(1) + 1 >= CURVED_VALUES
        if not 0 < (n_curved := int(is_curved.sum())) <= CURVE_COLUMNS // 2:
            return self
        x, ordered = x[is_curved], ordered[is_curved]
        ranks = torch.searchsorted(ordered, x) + torch.searchsorted(ordered, x, right=True)
        # The first cosine is left out, as it is nearly the line.
        orders = 2 + torch.arange(min(CURVE_COLUMNS // n_curved, COSINES)).to(factors)
        curves = (
            (ranks.T[..., None] * orders * (math.pi / 2 / x.shape[1])).cos() / orders
        ).flatten(1)
        variance = CURVE_VARIANCE * self.dispersion.mean() / curves.square().sum(1).mean()
        n, more = len(self.design), curves.shape[1]
        shared = pad(self.shared, (0, more, 0, more))
        shared[0].diagonal()[-more:] = variance
        return self._replace(
            design=torch.cat([self.design, curves[:n]], 1),
            learned=torch.cat([self.learned, factors * curves[n:]], 1),
            shared=shared,
            own=pad(self.own, (0, more, 0, more)),
        )


def learned_rows(
    summaries: Sequence[Summary], moments: Moments
) -> tuple[Tensor, list[int], Tensor]:
    """Turn summaries into a posterior's ``learned``, ``heights`` and ``n_rows``."""
    d, heights = moments.n_features, [len(summary.rows) for summary in summaries]
    rows = torch.cat([summary.rows[:, : d + 1] for summary in summaries])
    origins = torch.stack([summary.origin[:d] for summary in summaries]) - moments.mean[:d]
    shifts = origins.repeat_interleave(rows.new_tensor(heights, dtype=torch.long), 0)
    rows[:, 1:] = rows[:, 1:].addcmul(rows[:, :1], shifts) * moments.inverse_scale()
    return rows, heights, torch.stack([summary.n_rows for summary in summaries])


def _curvature(chances: Tensor) -> Tensor:
    return row_curvature(chances.reshape(len(chances), -1))
