"""The baseline that shares everything."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.base import Learner, Predictor, plain_arithmetic
from torch_lifelong.learners.linear import Linear
from torch_lifelong.learners.records import Records, Slot
from torch_lifelong.learners.rows import Rows, with_earlier_rows
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.ridge import fit_linear
from torch_lifelong.tasks.task import Kind, Label, Task

GROWTH = 0.1


class _Fit(NamedTuple):
    weights: Tensor  # (p, columns)
    waiting: Tensor  # () rows that have arrived since


class _Lesson(NamedTuple):
    frame: Frame
    fit: _Fit
    n_updates: int


class Pooled(Learner[_Lesson]):
    """One ridge or logistic regression for all tasks, with its penalty chosen by the evidence.

    Use it to see whether the tasks differ at all.

    Cost: it keeps every row, and refits when they have grown by a tenth, so that the average
    time per task does not grow. ``consolidate`` brings the last rows in.

    >>> learner = Pooled()
    >>> _ = learner.learn(Task("leeds", [[i] for i in range(9)], range(0, 18, 2)))
    >>> learner.predict(None, [[10]]).round().tolist()
    [20.0]
    """

    keeps_rows = True
    is_baseline = True

    def __init__(self) -> None:
        super().__init__()
        self.rows = Records(Rows)
        self.frame = Slot(Frame)
        self.fit = Slot(_Fit)

    def fit_task(self, task: Task) -> tuple[Predictor, _Lesson]:
        """Refit with the task's rows if that is due."""
        lesson = self._grown(task)
        weights = self._columns(
            lesson.fit.weights, self._labels_with(task), task.classes, task.kind
        )
        return Linear(lesson.frame, weights, task.kind), lesson

    def absorb(self, task: Task, lesson: _Lesson) -> None:
        """Keep the rows and the fit."""
        if lesson.n_updates != self.n_updates:
            lesson = self._grown(task)
        whole = with_earlier_rows(task, self.rows.get(task.name))
        self.rows[task.name] = Rows(whole.x, whole.y)
        self.frame.put(lesson.frame)
        self.fit.put(lesson.fit)

    def consolidate(self) -> None:
        """Refit on all rows."""
        if self.kind and self.fit.value.waiting:
            with plain_arithmetic(self.anchor.device):
                lesson = self._refit(self._kept(self.kind), self.classes(None))
            self.frame.put(lesson.frame)
            self.fit.put(lesson.fit)

    def predictor(self, name: str | None) -> Predictor:
        """Return the one model, on the task's classes."""
        labels, classes = self.classes(None), self.classes(name)
        weights = self._columns(self.fit.value.weights, labels, classes, self.kind)
        return Linear(self.frame.value, weights, self.kind)

    def components(self) -> dict[str, Tensor]:
        """Return the model's slopes."""
        labels = self.classes(None) if self.kind == "multiclass" else ("all tasks",)
        return dict(zip(map(str, labels), self.fit.value.weights[1:].T, strict=False))

    def _grown(self, task: Task) -> _Lesson:
        if fit := self.fit.peek():
            waiting = fit.waiting + len(task)
            if waiting < GROWTH * self.frame.value.n_rows:
                return _Lesson(self.frame.value, _Fit(fit.weights, waiting), self.n_updates)
        return self._refit([*self._kept(task.kind), task], self._labels_with(task))

    def _kept(self, kind: Kind) -> list[Task]:
        return [rows.as_task(name, kind, self.classes(name)) for name, rows in self.rows.items()]

    def _refit(self, tasks: Sequence[Task], labels: tuple[Label, ...]) -> _Lesson:
        kind = tasks[0].kind
        if kind == "multiclass":
            tasks = [task.with_classes(labels) for task in tasks]
        x = torch.cat([task.x for task in tasks])
        targets = torch.cat([task.targets() for task in tasks])
        frame, weights = fit_linear(x, targets, kind == "regression")
        return _Lesson(frame, _Fit(weights, x.new_zeros(())), self.n_updates)

    @staticmethod
    def _columns(
        weights: Tensor, labels: tuple[Label, ...], classes: tuple[Label, ...], kind: Kind | None
    ) -> Tensor:
        if kind != "multiclass":
            return weights
        padded = torch.nn.functional.pad(weights, (0, len(labels) - weights.shape[1]))
        return padded[:, [labels.index(label) for label in classes]]
