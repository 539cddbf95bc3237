"""What the loop asks of a curriculum."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task


class Curriculum(ABC):
    """Chooses the next task.

    A choice must follow from the learner, the pool and the constructor's arguments alone, so that
    a resumed run makes the same one.

    Attributes:
        warm_up: How many of the first choices are random, once ``start`` has run.
    """

    warm_up = 0

    def check(self, learner: Learner[Any], tasks: Sequence[Task]) -> None:  # noqa: B027
        """Refuse a learner or tasks that will not do, before any work."""

    def start(self, learner: Learner[Any], tasks: Sequence[Task]) -> None:  # noqa: B027
        """Prepare to choose among ``tasks``."""

    @abstractmethod
    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return a key of ``pool``, which holds the tasks not yet learned, by position."""
