"""Rows as they arrived, with their tasks mixed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_lifelong.core.task import Task
from torch_lifelong.errors import require_count


class Arrival(NamedTuple):
    """Rows that are all predicted before any is learned."""

    tasks: list[Task]
    indices: list[np.ndarray]  # of each task's rows in the table


def arrivals(tasks: Sequence[Task], indices: Mapping[str, np.ndarray], size: int) -> list[Arrival]:
    """Cut whole tasks into arrivals of ``size`` rows, by the rising ``indices`` of their rows."""
    require_count("batch", size)
    order = np.sort(np.concatenate([indices[task.name] for task in tasks]))
    found = [Arrival([], []) for _ in range(0, len(order), size)]
    pieces = []
    for task in tasks:
        own = indices[task.name]
        turns, starts = np.unique(np.searchsorted(order, own) // size, return_index=True)
        for turn, start, stop in zip(turns, starts, [*starts[1:], len(own)], strict=True):
            pieces.append((turn, task[start:stop], own[start:stop]))
    for turn, task, own in sorted(pieces, key=lambda piece: piece[2][0]):
        found[turn].tasks.append(task)
        found[turn].indices.append(own)
    return found
