"""What the meta-callback asks of a curriculum."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch_lifelong.learners import Learner
from torch_lifelong.tasks.task import Task


class Curriculum(Protocol):
    """Chooses the next task."""

    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return a key of ``pool``, which holds the tasks not yet learned, by position."""
