"""The models of all tasks in one frozen form, for serving and export."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.predictor import Asked
from torch_lifelong.core.task import Label

# From a task's position and a row's design to its target's variance and degrees of freedom.
Spread: TypeAlias = Callable[[int, np.ndarray], tuple[float, float]]


class Served(Protocol):
    """Fixed models of some tasks, on the CPU and indexed by position. The last is a new task's."""

    def row(self, task: int, x: np.ndarray, asked: Asked) -> np.ndarray:
        """Predict one row ``(d,)``, with the least overhead.

        Returns:
            For a number, the columns of ``asked.columns``. For classes, of which nothing is asked,
            the probability of the positive one or of each.
        """

    def program(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function of tasks ``(n,)`` and rows ``(n, d)`` for ``torch.export``."""


class Affine(NamedTuple):
    """The scores ``[1, (x - centre) scale] @ weights``."""

    centre: Tensor
    scale: Tensor
    weights: Tensor  # (1 + d, columns)
    covariance: Tensor | None = None  # of the weights, if a probability is averaged over them


@runtime_checkable
class HasWeights(Protocol):
    """A task's predictor whose scores are linear in its inputs."""

    def affine(self) -> Affine | None:
        """Return the weights, or ``None`` if they alone do not determine a prediction."""

    def contrasts(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return what steps ``(k, d)`` add to the scores ``(k, columns)``, and the variances."""


class LinearTasks:
    """Linear models of several tasks. A class that a task lacks gets a probability of 0.

    They give intervals and quantiles only if they have a ``spread``.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        classes: Sequence[Sequence[Label]],
        models: list[Affine],
        spread: Spread | None = None,
    ) -> None:
        def stacked(tensors: list[Any]) -> np.ndarray:
            return torch.stack(tensors).numpy(force=True)

        self.likelihood, self.spread = likelihood, spread
        self.centres = stacked([model.centre for model in models])
        self.scales = stacked([model.scale for model in models])
        covariances = [model.covariance for model in models]
        self.covariances = None if covariances[0] is None else stacked(covariances)
        if not likelihood.per_class:
            self.weights = stacked([model.weights for model in models])
            return
        columns = {label: index for index, label in enumerate(classes[-1])}
        self.weights = np.zeros((len(models), len(models[0].weights), len(columns)))
        self.weights[:, 0] = -1e30
        for weights, labels, model in zip(self.weights, classes, models, strict=True):
            weights[:, [columns[label] for label in labels]] = model.weights.numpy(force=True)

    def row(self, task: int, x: np.ndarray, asked: Asked) -> np.ndarray:
        """Predict one row in NumPy, whose calls cost less than torch's."""
        design = np.empty(1 + len(x))
        design[0], design[1:] = 1, (x - self.centres[task]) * self.scales[task]
        scores = design @ self.weights[task]
        if asked:
            assert self.spread is not None
            variance, freedom = self.spread(task, design)
            return scores + math.sqrt(variance) * scipy.special.stdtrit(
                freedom, [0.5, *asked.shares]
            )
        if self.covariances is not None:  # the probit approximation of the mean probability
            scores /= math.sqrt(1 + math.pi / 8 * design @ self.covariances[task] @ design)
        if self.likelihood.per_class:
            return scipy.special.softmax(scores)
        return scipy.special.expit(scores) if self.likelihood.has_classes else scores

    def program(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that predicts rows of any tasks in torch."""
        centres, scales, weights = map(torch.from_numpy, (self.centres, self.scales, self.weights))
        covariances = None if self.covariances is None else torch.from_numpy(self.covariances)

        def predict(tasks: Tensor, x: Tensor) -> Tensor:
            design = pad((x - centres[tasks]) * scales[tasks], (1, 0), value=1.0)[:, None]
            scores = design @ weights[tasks]
            if covariances is not None:
                scores *= (1 + math.pi / 8 * design @ covariances[tasks] @ design.mT).rsqrt()
            return self.likelihood.mean(scores[:, 0])

        return predict
