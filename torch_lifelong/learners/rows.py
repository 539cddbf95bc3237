"""The raw rows that some learners keep."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.tasks.task import Kind, Label, Task


class Rows(NamedTuple):
    """A task's features ``(n, d)`` and targets ``(n,)``, as a record."""

    x: Tensor
    y: Tensor

    def as_task(self, name: str, kind: Kind, classes: tuple[Label, ...]) -> Task:
        """Return the rows as a task. They were checked when they arrived."""
        return Task.__new__(Task).replace(name=name, kind=kind, classes=classes, x=self.x, y=self.y)


def with_earlier_rows(task: Task, earlier: Rows | None) -> Task:
    """Put a task's earlier rows before its new ones, in a copy that the caller cannot alter."""
    if earlier is None:
        return task.replace(x=task.x.clone(), y=task.y.clone())
    return task.replace(x=torch.cat([earlier.x, task.x]), y=torch.cat([earlier.y, task.y]))
