"""Predictions and intervals of solved tasks, and their frozen form for serving and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_lifelong.core.predictor import Asked, Predictor
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.wide.blend import error_quantile
from torch_lifelong.learners.wide.frame import Frame
from torch_lifelong.learners.wide.members import Fitted, SolvedTask

LOGIT_NOISE = 4.0  # The variance of a label's working response, at a probability of a half.
MOST_ROWS = 4096  # Rows are predicted this many at a time, to bound the memory.


@dataclass(frozen=True)
class TaskModel:
    """The predictor of one solved task."""

    fitted: Fitted
    schema: Schema
    solved: SolvedTask

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        if not torch.compiler.is_exporting() and len(x) > MOST_ROWS:
            return torch.cat([self(rows) for rows in x.split(MOST_ROWS)])
        scores = self.fitted.parts.features(self._design(x)) @ self.solved.weights
        return _means(self.fitted, scores)

    def with_intervals(self, asked: Asked, rows: Tensor | None) -> Predictor:
        """Return a predictor of the mean and all that is asked, given the task's ``rows``."""
        return partial(self._columns, asked, rows)

    def rise_variance(self, rows: Tensor, steps: Tensor) -> Tensor:
        """Return the variance of what steps ``(k, d)`` add to a score, by the task's own rows."""
        frame = self.fitted.parts.frame
        noise = LOGIT_NOISE
        if self.fitted.likelihood.is_gaussian:
            noise = float(self.solved.scale * frame.target_scale) ** 2
        return noise * self._variance(self._design(rows)[:, 1:], steps * frame.scale)

    def _design(self, x: Tensor) -> Tensor:
        return self.fitted.parts.frame.design(self.schema.features(x))

    def _columns(self, asked: Asked, rows: Tensor | None, x: Tensor) -> Tensor:
        mean, z, frame = self(x), self._design(x)[:, 1:], self.fitted.parts.frame

        def quantile(share: float) -> Tensor:
            if self.fitted.likelihood.is_gaussian:
                return mean + self.fitted.blend.quantile(share, is_new=rows is None) * spread
            return (mean.logit() + torch.special.ndtri(x.new_tensor(share)) * spread).sigmoid()

        if self.fitted.likelihood.is_gaussian:
            spread = self.solved.scale * _error_unit(frame, z)
        else:
            seen = z.new_zeros(1, z.shape[1]) if rows is None else self._design(rows)[:, 1:]
            spread = (LOGIT_NOISE * (self._variance(seen, z - seen.mean(0)) + 1 / len(seen))).sqrt()

        def interval(level: float) -> tuple[Tensor, Tensor]:
            lower, upper = quantile((1 - level) / 2), quantile((1 + level) / 2)
            return lower.minimum(mean), upper.maximum(mean)

        return asked.columns(mean, interval, quantile)

    def _variance(self, seen: Tensor, directions: Tensor) -> Tensor:
        """Return the ridge's posterior variance along directions ``(k, d)``, over the noise."""
        penalty = self.fitted.parts.penalties.ridge
        _, lengths, axes = torch.linalg.svd(seen - seen.mean(0), full_matrices=False)
        explained = (directions @ axes.T).square() @ (
            1 / penalty - 1 / (penalty + lengths.square())
        )
        return (directions.square().sum(1) / penalty - explained).clamp_min(0)


class WideTasks:
    """The weights of solved tasks, of which the last is a new one with every label.

    Args:
        fitted: The bank.
        schema: The roles of the columns.
        solved: The tasks.
        labels: The numbers of each task's classes. A class that a task lacks gets a chance of 0.
    """

    def __init__(
        self,
        fitted: Fitted,
        schema: Schema,
        solved: Sequence[SolvedTask],
        labels: Sequence[tuple[int, ...]],
    ) -> None:
        # The metric and the memory are already in the weights, and other tasks' means stay out.
        parts = fitted.parts._replace(counts=None, metric=None, memory=None)
        parts = tree_map_only(Tensor, Tensor.cpu, parts)
        self.fitted, self.schema = Fitted(fitted.likelihood, parts, None), schema  # type: ignore[arg-type]
        self.labels, self.weights = list(labels), [task.weights.cpu() for task in solved]
        self.scales = [float(task.scale) for task in solved]
        self.errors = fitted.blend.errors.cpu(), fitted.blend.new_errors.cpu()
        self._quantiles: dict[tuple[bool, float], float] = {}

    def row(self, task: int, x: np.ndarray, asked: Asked) -> np.ndarray:
        """Predict one row."""
        parts = self.fitted.parts
        with torch.inference_mode():
            design = self._design(torch.from_numpy(x[None]))
            scores = parts.features(design) @ self.weights[task]
            values = _means(self.fitted, scores).numpy().reshape(-1)
        if asked:
            spread = self.scales[task] * float(_error_unit(parts.frame, design[:, 1:]))
            is_new, n_ends = task == len(self.weights) - 1, 2 * len(asked.levels)
            errors = np.array([0, *(self._quantile(is_new, share) for share in asked.shares)])
            lower, upper = errors[1 : 1 + n_ends : 2], errors[2 : 2 + n_ends : 2]
            lower[:], upper[:] = lower.clip(max=0), upper.clip(min=0)
            return values + spread * errors
        if not self.fitted.likelihood.per_class:
            return values
        chances = np.zeros(len(self.labels[-1]))
        chances[list(self.labels[task])] = values
        return chances

    def program(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that predicts rows of any tasks."""
        table = self.weights[-1].new_zeros(len(self.weights), *self.weights[-1].shape)
        for full, labels, weights in zip(table, self.labels, self.weights, strict=True):
            full[0] = -1e30
            full[:, list(labels) if self.fitted.likelihood.per_class else slice(None)] = weights

        def predict(tasks: Tensor, x: Tensor) -> Tensor:
            features = self.fitted.parts.features(self._design(x))
            return _means(self.fitted, (features[:, None] @ table[tasks])[:, 0])

        return predict

    def _design(self, x: Tensor) -> Tensor:
        return self.fitted.parts.frame.design(self.schema.features(x))

    def _quantile(self, is_new: bool, share: float) -> float:
        if (is_new, share) not in self._quantiles:
            self._quantiles[is_new, share] = float(error_quantile(self.errors[is_new], share))
        return self._quantiles[is_new, share]


def _error_unit(frame: Frame, z: Tensor) -> Tensor:
    """Return ``(n,)``, the target's scale, which grows with the length of an unusual row."""
    return frame.target_scale * (z.square().sum(1) / frame.usual_norm).clamp_min(1).sqrt()


def _means(fitted: Fitted, scores: Tensor) -> Tensor:
    frame = fitted.parts.frame
    return fitted.likelihood.mean(scores * frame.target_scale + frame.target_centre)
