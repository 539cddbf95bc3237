"""What the loop asks of a curriculum."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task
from torch_lifelong.errors import InputError, require, suggestion


class Curriculum(ABC):
    """Chooses the next task.

    A choice must follow from the learner, the pool and the constructor's arguments alone, so that
    a resumed run makes the same one.

    Attributes:
        warm_up: How many of the first choices are random, once ``start`` has run.
    """

    warm_up = 0

    def check(self, learner: Learner[Any], tasks: Sequence[Task]) -> None:  # noqa: B027
        """Refuse a learner or tasks that it cannot work with, before any work."""

    def start(self, learner: Learner[Any], tasks: Sequence[Task]) -> None:  # noqa: B027
        """Prepare to choose among ``tasks``."""

    @abstractmethod
    def choose(self, learner: Learner[Any], pool: Mapping[int, Task]) -> int:
        """Return a key of ``pool``, which holds the tasks not yet learned, by position."""


def first_best(scores: Tensor) -> int:
    """Return the position of the highest score. Those that differ only by rounding are a tie."""
    return int((scores >= scores.max() - 1e-9 * scores.max().abs()).int().argmax())


def as_targets(targets: str | Sequence[str | Task]) -> list[str | Task]:
    """Return one target, or several, as a list."""
    given = [targets] if isinstance(targets, str | int | Task) else list(targets or ())
    require(bool(given), "curriculum.targets", targets, "one or more task names")
    return [target if isinstance(target, Task) else str(target) for target in given]


def find_targets(targets: Sequence[str | Task], tasks: Sequence[Task]) -> list[Task]:
    """Return the targets as tasks, looking up any that are given by name."""
    named = {task.name: task for task in tasks}
    for target in targets:
        if isinstance(target, str) and target not in named:
            raise InputError(f"There is no target task {target!r}. {suggestion(target, named)}")
    return [named[target] if isinstance(target, str) else target for target in targets]
