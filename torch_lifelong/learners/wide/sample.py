"""The bounded sample of tasks on which the bank's shared parts are fitted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.wide.frame import Frame
from torch_lifelong.numerics.batches import group_sums, largest_task_size

N_FOLDS = 4  # of tasks. Each shared part is fitted without each fold, and then on all tasks.


# A sample has at most this many tasks and classes, and rows of this many numbers in all.
MOST_TASKS, MOST_CLASSES, MOST_NUMBERS = 2048, 4096, 2**24
FEWEST_ROWS, MOST_ROWS = 4096, 32_768  # The bounds on the rows that those numbers allow.
# Tasks are left out rather than thinned below this many rows, or this many for each class.
TASK_ROWS, CLASS_ROWS = 128, 8


def sample_size(tasks: Iterable[tuple[int, int]], width: int) -> list[int]:
    """Return how many rows a sample takes of each of the first tasks.

    ``tasks`` gives the numbers of rows and classes of each. It is read only as far as needed.
    """
    budget = min(max(MOST_NUMBERS // width, FEWEST_ROWS), MOST_ROWS)
    sizes, floors, n_rows, n_classes = [], [], 0, 0
    for size, classes in islice(tasks, MOST_TASKS):
        sizes.append(size)
        floors.append(min(size, max(TASK_ROWS, CLASS_ROWS * classes)))
        n_rows, n_classes = n_rows + floors[-1], n_classes + min(classes, size)
        if n_rows >= budget or n_classes >= MOST_CLASSES:
            break
    return np.clip(largest_task_size(sizes, budget), floors, sizes).tolist()


class WideTask(NamedTuple):
    """A task's rows, as the bank reads them."""

    x: Tensor  # (n, d) in either precision, with zeros in the columns that are not features
    y: Tensor  # (n,) numbers, or positions among the task's classes
    labels: tuple[int, ...]  # a number for each class, which is the same in all tasks that have it
    key: int  # a hash of the name, by which the task recognises its own classes in the memory

    def thinned(self, most: int) -> "WideTask":
        """Return the task with at most ``most`` rows, drawn at random."""
        if len(self.y) <= most:
            return self
        rows = np.sort(np.random.default_rng(0).permutation(len(self.y))[:most])
        return self._replace(x=self.x[rows], y=self.y[rows])


class ClassMeans(NamedTuple):
    """The classes of the sampled tasks that have rows. Each task's classes count separately."""

    means: Tensor  # (m, d) of z
    scores: Tensor  # (m, k) of those means, along the principal axes
    counts: Tensor  # (m,)
    task: Tensor  # (m,)
    labels: Tensor  # (m,)
    of_row: Tensor  # (n,) the class of each row


@dataclass(frozen=True)
class Sample:
    """Tasks in random order, with their rows one task after another.

    Attributes:
        z: ``(n, d)``, the rows in the frame, in single precision.
    """

    tasks: Sequence[WideTask]
    likelihood: Likelihood
    frame: Frame
    z: Tensor

    @classmethod
    def of(cls, tasks: Sequence[WideTask], likelihood: Likelihood, schema: Schema) -> "Sample":
        """Measure a frame on the tasks' rows."""
        x = torch.cat([task.x for task in tasks]).double()
        return cls(tasks, likelihood, *Frame.of(x, [task.y for task in tasks], likelihood, schema))

    @cached_property
    def sizes(self) -> Tensor:
        """``(T,)``, each task's number of rows."""
        return self.z.new_tensor([len(task.y) for task in self.tasks], dtype=torch.long)

    @cached_property
    def task(self) -> Tensor:
        """``(n,)``, the task of each row."""
        return torch.repeat_interleave(self.sizes, output_size=len(self.z))

    @cached_property
    def y(self) -> Tensor:
        """``(n,)``, the targets."""
        return torch.cat([task.y for task in self.tasks])

    @cached_property
    def scores(self) -> Tensor:
        """``(n, k)``, the rows along the frame's principal axes."""
        return self.z @ self.frame.axes.to(self.z)

    @cached_property
    def mean_square(self) -> Tensor:
        """The mean squared norm of the rows."""
        return self.z.square().sum().double() / len(self.z)

    @cached_property
    def fitted(self) -> Tensor:
        """``(T, N_FOLDS + 1)``, which marks the tasks that each fit reads. The last reads all."""
        folds = torch.arange(len(self.tasks), device=self.z.device) % N_FOLDS
        return folds[:, None] != torch.arange(N_FOLDS + 1, device=self.z.device)

    @cached_property
    def declared(self) -> tuple[Tensor, Tensor]:
        """The label and the task of each class of each task, whether or not it has rows."""
        labels = self.sizes.new_tensor([label for task in self.tasks for label in task.labels])
        counts = self.sizes.new_tensor([len(task.labels) for task in self.tasks])
        return labels, torch.repeat_interleave(counts, output_size=len(labels))

    @cached_property
    def classes(self) -> ClassMeans:
        """The classes that have rows."""
        labels, task = self.declared
        starts = torch.searchsorted(task, self.task)
        present, of_row, counts = (starts + self.y.long()).unique(True, True, True)
        means = group_sums(self.z, of_row, len(present)) / counts[:, None]
        scores = means @ self.frame.axes.to(means)
        return ClassMeans(means, scores, counts.to(means), task[present], labels[present], of_row)

    def in_own_fold(self, values: Tensor) -> Tensor:
        """Pick from ``(n, fits, ...)`` each row's values under the fit without its task."""
        return values[torch.arange(len(values), device=values.device), self.task % N_FOLDS]

    def task_sums(self, values: Tensor) -> Tensor:
        """Sum ``(n, ...)`` over the rows of each task."""
        return group_sums(values, self.task, len(self.tasks))


def with_constant(values: Tensor, softening: Tensor) -> Tensor:
    """Put the root of ``softening`` before each row, so that its cosines also see its length."""
    padded = pad(values, (1, 0))
    padded[..., 0] = softening.sqrt()
    return padded
