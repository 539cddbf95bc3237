"""Solving tasks in one process, and learning from the solutions in another."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.solution import Solutions
from torch_lifelong.core.task import Task

# A worker that summarises class labels first learns WARM_UP tasks itself, unless its learner has.
WARM_UP = 256


def solve_remotely(
    learner: Learner[Any], tasks: Sequence[Task], batch_tasks: int | None, n_before: int
) -> Iterator[Solutions | Task]:
    """Yield solutions that hold no rows. A task that cannot be batched is yielded whole.

    ``n_before`` is about how many tasks the receiving learner will have learned by then.
    """
    first = tasks[0]
    if not learner.learns_batches(first.likelihood, first.width):
        yield from tasks
        return
    if first.classes and not learner.keeps_rows and learner.n_updates < WARM_UP:
        learner = deepcopy(learner)  # Its prior is then a fair point at which to expand the loss.
        learner.learn_many([task.replace(name=f"\0{task.name}") for task in tasks[:WARM_UP]])
    start = 0
    while start < len(tasks):
        size = batch_tasks or learner.tasks_per_batch(
            n_before + start, first.likelihood, first.width
        )
        batch = learner.next_batch(tasks[start : start + size])
        yield learner.solve_many(batch).portable() if batch else tasks[start]
        start += max(len(batch), 1)


def learn_received(learner: Learner[Any], received: Solutions | Task) -> None:
    """Learn from one result of ``solve_remotely``."""
    if isinstance(received, Solutions):
        learner.update_many(received)
    else:
        learner.learn(received)
