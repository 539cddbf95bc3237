"""The linear predictor that most learners end in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.task import Label, Task
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.ridge import fit_classifier, fit_regression
from torch_lifelong.numerics.summary import summarise


@dataclass(frozen=True)
class Linear:
    """Weights ``(p, columns)`` on the standardised design, followed by the likelihood's mean."""

    moments: Moments
    weights: Tensor
    likelihood: Likelihood

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor, likelihood: Likelihood) -> "Linear":
        """Fit rows ``(n, d)`` to ``(n, columns)``, with the penalty chosen by the evidence."""
        if likelihood.is_gaussian:
            moments = Moments.of(x, targets[:, 0])
            return cls(moments, fit_regression(summarise(x, targets), moments), likelihood)
        moments = Moments.of(x)
        return cls(moments, fit_classifier(x, targets, moments), likelihood)

    def __call__(self, x: Tensor) -> Tensor:
        """Predict rows ``(n, d)``."""
        return self.likelihood.mean(self.moments.design(x) @ self.weights + self.moments.mean[-1])


def moments_of(task: Task) -> Moments:
    """Measure one task's rows."""
    return Moments.of(task.x, task.y if task.likelihood.is_gaussian else None)


def average_weights(learner: Learner[Any], weights: Callable[[str], Tensor]) -> Tensor:
    """Average all tasks' weights ``(p, columns)``; each class over the tasks that have it."""
    if not learner.likelihood.per_class:
        return torch.stack([weights(name) for name in learner.names]).mean(0)
    columns: dict[Label, list[Tensor]] = {label: [] for label in learner.classes(None)}
    for name in learner.names:
        for label, column in zip(learner.classes(name), weights(name).T, strict=True):
            columns[label].append(column)
    return torch.stack([torch.stack(found).mean(0) for found in columns.values()], 1)
