"""Orders that look at no label, and suit any learner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task
from torch_lifelong.curricula.base import Curriculum
from torch_lifelong.errors import require_count


class Given(Curriculum):
    """Take the tasks in the order given."""

    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return the first task that is left."""
        return next(iter(pool))


class Random(Curriculum):
    """Take the tasks in a random order, which other curricula use to break ties."""

    def __init__(self, seed: int = 0) -> None:
        require_count("seed", seed, least=0)
        self.seed = seed
        self._order: list[int] = []
        self._next = 0

    def start(self, learner: Learner[Any], tasks: Sequence[Task]) -> None:
        """Draw the order."""
        self._order, self._next = self.order(tasks), 0

    def order(self, tasks: Sequence[Task]) -> list[int]:
        """Return the tasks' positions in the order to take them."""
        return np.random.default_rng([self.seed, 4]).permutation(len(tasks)).tolist()

    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return the first task of that order that is left."""
        while self._order[self._next] not in pool:
            self._next += 1
        return self._order[self._next]

    def rest(self, pool: Mapping[int, Task]) -> Iterator[int]:
        """Go through the positions that are still in the pool, in order."""
        later = map(self._order.__getitem__, range(self._next, len(self._order)))
        return filter(pool.__contains__, later)


class Largest(Random):
    """Take the tasks with the most rows first: the control that a selector should beat."""

    def order(self, tasks: Sequence[Task]) -> list[int]:
        """Sort by size."""
        return sorted(super().order(tasks), key=lambda index: -len(tasks[index]))
