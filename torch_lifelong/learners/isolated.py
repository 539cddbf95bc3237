"""The baseline that shares nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.base import Learner, Predictor
from torch_lifelong.learners.linear import Linear
from torch_lifelong.learners.records import Records
from torch_lifelong.learners.rows import Rows, with_earlier_rows
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.ridge import fit_linear
from torch_lifelong.tasks.task import Task


class _Weights(NamedTuple):
    weights: Tensor


class Isolated(Learner[tuple[Rows, Linear]]):
    """A ridge or logistic regression per task, with its penalty chosen by the evidence.

    This is what transfer has to beat. With no task given it knows only the average target,
    or how often each label occurs.

    Cost: it keeps every row, to refit a task that returns. Time per task does not grow.

    >>> learner = Isolated()
    >>> _ = learner.learn(Task("leeds", [[i] for i in range(9)], range(0, 18, 2)))
    >>> learner.predict("leeds", [[10]]).round().tolist()
    [20.0]
    """

    keeps_rows = True
    is_baseline = True

    def __init__(self) -> None:
        super().__init__()
        self.rows = Records(Rows)
        self.frames = Records(Frame)
        self.fits = Records(_Weights)

    def fit_task(self, task: Task) -> tuple[Predictor, tuple[Rows, Linear]]:
        """Fit all of the task's rows."""
        whole = with_earlier_rows(task, self.rows.get(task.name))
        fit = Linear(*fit_linear(whole.x, whole.targets(), task.kind == "regression"), task.kind)
        return fit, (Rows(whole.x, whole.y), fit)

    def absorb(self, task: Task, lesson: tuple[Rows, Linear]) -> None:
        """Keep the rows and their fit."""
        rows, fit = lesson
        self.rows[task.name] = rows
        self.frames[task.name] = fit.frame
        self.fits[task.name] = _Weights(fit.weights)

    def predictor(self, name: str | None) -> Predictor:
        """Return the task's own fit."""
        if name is not None:
            return Linear(self.frames[name], self.fits[name].weights, self.kind)
        if self.kind == "multiclass":
            position = {label: index for index, label in enumerate(self.classes(None))}
            labels = [
                rows.y.new_tensor([position[label] for label in self.classes(known)])[rows.y]
                for known, rows in self.rows.items()
            ]
            counts = torch.cat(labels).bincount(minlength=len(position)).double()
            average = counts / counts.sum()
        else:
            average = torch.cat([rows.y for rows in self.rows.values()]).double().mean()
        return lambda x: average.expand(x.shape[0], *average.shape).clone()
