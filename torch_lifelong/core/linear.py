"""The linear predictor that most learners end in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.task import Label, Task
from torch_lifelong.numerics.moments import Moments


@dataclass(frozen=True)
class Linear:
    """Weights ``(p, columns)`` on a frame's design, followed by the link for a kind of task."""

    moments: Moments
    weights: Tensor
    likelihood: Likelihood

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        return self.likelihood.mean(self.moments.design(x) @ self.weights + self.moments.mean[-1])


def moments_of(task: Task) -> Moments:
    """Measure one task's rows."""
    return Moments.of(task.x, task.y if task.likelihood.is_gaussian else None)


def average_task(learner: Learner[Any], linear: Callable[[str], Linear]) -> Linear:
    """Average the weights of all tasks, which share a frame; each class over those that have it."""
    fits = {name: linear(name) for name in learner.names}
    first = fits[learner.names[0]]
    if not learner.likelihood.per_class:
        return replace(first, weights=torch.stack([fit.weights for fit in fits.values()]).mean(0))
    columns: dict[Label, list[Tensor]] = {label: [] for label in learner.classes(None)}
    for name, fit in fits.items():
        for label, column in zip(learner.classes(name), fit.weights.T, strict=True):
            columns[label].append(column)
    means = [torch.stack(found).mean(0) for found in columns.values()]
    return replace(first, weights=torch.stack(means, 1))
