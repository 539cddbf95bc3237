"""Many tasks' losses in one batch: exact if squared, and expanded about a point if logistic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.logistic import INTERCEPT_VARIANCE, LOGIT_VARIANCE
from torch_lifelong.numerics.moments import TINY, Moments
from torch_lifelong.numerics.ridge import with_intercept
from torch_lifelong.numerics.summary import Summary, stack

# How far, in logits, a misjudged row may ask to move. Newton's method would let it ask for
# exp(|logit|), and diverge. This changes the curvature alone, and so not the minimum.
REACH = 30.0


class Quadratics(NamedTuple):
    """The losses ``|design @ w - response|^2 / 2``. Only a task's first row has an intercept."""

    design: Tensor  # (tasks, r, p)
    response: Tensor  # (tasks, r, 1)
    n_rows: Tensor  # (tasks,)
    variance: Tensor  # () of the target, or what stands in for that of logits
    regression: bool  # otherwise the noise is 1

    @classmethod
    def of(cls, summaries: Sequence[Summary], moments: Moments) -> "Quadratics":
        """Standardise regression tasks."""
        batch = stack(summaries)
        return cls(*moments.standardise(batch), batch.n_rows, moments.variance[-1] + TINY, True)

    @property
    def factor(self) -> Tensor:
        """``(tasks, r - 1, d)``, the design of the slopes once the intercept is fitted."""
        return self.design[:, 1:, 1:]

    @property
    def target(self) -> Tensor:
        """``(tasks, r - 1, 1)``, the response that goes with ``factor``."""
        return self.response[:, 1:]

    def with_intercept(self, slopes: Tensor) -> Tensor:
        """Turn slopes ``(tasks, d, 1)`` into weights ``(tasks, p, 1)``."""
        return with_intercept(self.design, self.response, slopes)

    def about(self, weights: Tensor | None) -> "Quadratics":
        """Return these same losses, which are their own expansion about any point."""
        return self


class LogLosses(NamedTuple):
    """Binary tasks' rows, cut into equal blocks so that tasks of any sizes batch."""

    design: Tensor  # (blocks, rows, p), zero where padded
    labels: Tensor  # (blocks, rows, 1)
    owner: Tensor  # (blocks,) each block's task
    n_rows: Tensor  # (tasks,)

    @classmethod
    def of(cls, tasks: Sequence[Summary], moments: Moments) -> "LogLosses":
        """Standardise tasks. They hold their rows ``[1, x, y]`` whole, about one origin."""
        size = max(32, moments.n_features)
        parts = [pad(task.rows, (0, 0, 0, -len(task.rows) % size)) for task in tasks]
        blocks = torch.cat(parts).unflatten(0, (-1, size))
        owner = [index for index, part in enumerate(parts) for _ in range(len(part) // size)]
        design, labels = moments.standardise(tasks[0]._replace(rows=blocks))
        n_rows = torch.stack([task.n_rows for task in tasks])
        return cls(design, labels, torch.tensor(owner, device=blocks.device), n_rows)

    def about(self, weights: Tensor | None) -> Quadratics:
        """Expand the losses about ``(tasks, p, 1)``, or zero, with a wide prior on intercepts."""
        logits = self.labels * 0 if weights is None else self.design @ weights[self.owner]
        chances = logits.sigmoid()
        errors = self.labels - chances
        curvature = torch.maximum(chances * (1 - chances), errors.abs() / REACH).clamp_min(1e-8)
        working = (logits + errors / curvature) * self.design[..., :1]
        rows = torch.cat([self.design, working], -1)
        grams = rows.new_zeros(len(self.n_rows), rows.shape[-1], rows.shape[-1])
        grams.index_add_(0, self.owner, (rows * curvature).mT @ rows)
        grams[:, 0, 0] += 1 / INTERCEPT_VARIANCE
        triangle = cholesky(grams, 1e-10).mT
        variance = rows.new_tensor(LOGIT_VARIANCE)
        return Quadratics(triangle[..., :-1], triangle[..., -1:], self.n_rows, variance, False)


def settle(
    losses: Quadratics | LogLosses,
    step: Callable[[Quadratics], Tensor],
    weights: Tensor | None,
    *,
    tolerance: float,
    max_steps: int,
) -> Tensor:
    """Repeat ``step``, from the losses' expansion to new weights ``(tasks, p, 1)``.

    It stops when a step moves the fitted values by less than ``tolerance`` noise variances, in
    squares summed over the rows of the average task.
    """
    last = None
    for _ in range(max_steps):
        tasks = losses.about(weights)
        new = step(tasks)
        if weights is None:
            weights = new
            continue
        moved = (tasks.design @ (new - weights)).square().sum((1, 2), keepdim=True)
        misfit = (tasks.design @ new - tasks.response).square().sum() / tasks.n_rows.sum()
        if moved.mean() <= tolerance * (misfit + 1e-8 * tasks.variance if tasks.regression else 1):
            break
        # Half a step breaks the cycles that Newton's method can fall into.
        overshot = last is not None and not tasks.regression and moved > 0.9 * last
        weights, last = new - (new - weights) * overshot / 2, moved
    return new


def ridge_slopes(factor: Tensor, target: Tensor, penalty: Tensor | float) -> Tensor:
    """Minimise ``|factor w - target|^2 + penalty |w|^2`` for each task; ``(tasks, d, 1)``."""
    return torch.cholesky_solve(factor.mT @ target, cholesky(factor.mT @ factor, penalty))


def leading_directions(slopes: Tensor, count: int) -> Tensor:
    """Return ``(d, count)``, the main axes of ``(tasks, d, 1)``, scaled by their deviations."""
    _, sizes, axes = torch.linalg.svd(slopes[..., 0], full_matrices=False)
    scaled = axes[:count].T * sizes[:count] / len(slopes) ** 0.5
    return pad(scaled, (0, count - scaled.shape[1]))
