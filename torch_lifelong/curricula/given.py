"""The curriculum that chooses nothing."""

from collections.abc import Mapping
from typing import Any

from torch_lifelong.learners import Learner
from torch_lifelong.tasks.task import Task


class Given:
    """Take the tasks in the order given."""

    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return the first task that is left."""
        return next(iter(pool))
