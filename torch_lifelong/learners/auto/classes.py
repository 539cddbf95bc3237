"""Multiclass tasks in the bank for tables: an ensemble for each class against the rest."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import LIKELIHOODS
from torch_lifelong.core.predictor import Asked
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.auto.ensemble import Ensemble, TaskPosteriors
from torch_lifelong.learners.auto.refit import refit
from torch_lifelong.learners.auto.rows import TaskRows

BINARY = LIKELIHOODS["binary"]
UNFITTED_CHANCE = 1e-3  # The chance of a class that has come since the last refit.


class ClassPosteriors(NamedTuple):
    """The solved heads of ``B`` tasks, for each class."""

    by_class: list[TaskPosteriors]

    def select(self, tasks: list[int]) -> "ClassPosteriors":
        """Return the heads of the tasks at these positions."""
        return ClassPosteriors([posteriors.select(tasks) for posteriors in self.by_class])


class ClassEnsembles(NamedTuple):
    """Binary ensembles whose probabilities are scaled to add up to 1. It acts as an ``Ensemble``.

    A row's target is the position of its label among those of all tasks.
    """

    by_class: list[Ensemble]
    n_classes: int

    @classmethod
    def fit(
        cls,
        schema: Schema,
        n_classes: int,
        tasks: Sequence[TaskRows],
        *,
        quick: bool,
        others: Sequence[TaskRows] = (),
    ) -> "ClassEnsembles":
        """Fit an ensemble to each class of some tasks' rows."""
        by_class = []
        for index in range(n_classes):
            drawn, rest = ([against_rest(task, index) for task in part] for part in (tasks, others))
            by_class.append(refit(schema, BINARY, drawn, quick=quick, others=rest))
        return cls(by_class, n_classes)

    @property
    def schema(self) -> Schema:
        """The roles of the columns."""
        return self.by_class[0].schema

    def solve(self, rows: TaskRows, real: Tensor) -> ClassPosteriors:
        """Solve each class's heads for rows ``(B, n)``, of which ``real`` are not padding."""
        numbered = enumerate(self.by_class)
        return ClassPosteriors([part.solve(against_rest(rows, at), real) for at, part in numbered])

    def predict(self, x: Tensor, posteriors: ClassPosteriors | None, asked: Asked) -> Tensor:
        """Return the probabilities ``(B, n, classes)``. They have no intervals."""
        solved = posteriors.by_class if posteriors else [None] * len(self.by_class)
        pairs = zip(self.by_class, solved, strict=True)
        chances = torch.stack([ensemble.moments(x, heads)[0] for ensemble, heads in pairs], -1)
        chances = pad(chances, (0, self.n_classes - len(self.by_class)), value=UNFITTED_CHANCE)
        return chances / chances.sum(-1, keepdim=True)


Fitted: TypeAlias = Ensemble | ClassEnsembles


def ensembles_of(fitted: Fitted) -> list[Ensemble]:
    """Return the ensemble of each class, or the only one."""
    return [fitted] if isinstance(fitted, Ensemble) else fitted.by_class


def against_rest(rows: TaskRows, index: int) -> TaskRows:
    """Return the rows with a target of 1 for one class, and 0 for the others."""
    return rows._replace(y=(rows.y == index).to(rows.y))
