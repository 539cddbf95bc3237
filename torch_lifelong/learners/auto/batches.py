"""The rows of many tasks, padded into a few batches of tasks of similar size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Tasks join a batch of larger ones while that adds few rows: these many, or half as many again.
FREE_PADDING = 400


class Batch(NamedTuple):
    """Tasks ``(B,)``, the positions ``(B, n)`` of their rows, and which are no padding."""

    tasks: Tensor
    rows: Tensor
    real: Tensor


def batches(sizes: Sequence[int], device: torch.device, most_rows: int = 8192) -> list[Batch]:
    """Group tasks whose rows lie one after another. Padding repeats a task's last row."""
    groups: list[list[int]] = []
    padding = 0
    for task in sorted(range(len(sizes)), key=lambda task: -sizes[task]):
        length = sizes[groups[-1][0]] if groups else 0
        padding += length - sizes[task]
        fits = padding <= FREE_PADDING or 3 * sizes[task] >= 2 * length
        if not (groups and fits and len(groups[-1]) * max(length, 32) < most_rows):
            groups.append([])
            padding = 0
        groups[-1].append(task)
    counts = torch.tensor(sizes, device=device)
    starts, found = counts.cumsum(0) - counts, []
    for group in groups:
        tasks, steps = counts.new_tensor(group), torch.arange(sizes[group[0]], device=device)
        last = counts[tasks, None] - 1
        found.append(Batch(tasks, starts[tasks, None] + steps.minimum(last), steps <= last))
    return found


def unpadded(layout: Sequence[Batch], values: Sequence[Tensor]) -> Tensor:
    """Put each batch's values ``(B, n, ...)`` back in the order of the rows."""
    rows = torch.cat([batch.rows[batch.real] for batch in layout])
    flat = torch.cat([own[batch.real] for batch, own in zip(layout, values, strict=True)])
    return torch.empty_like(flat).index_copy_(0, rows, flat)


def totals(values: Tensor, groups: Tensor) -> Tensor:
    """Sum ``(n, ...)`` by group, in an order that is the same in every run on a GPU too."""
    ordered = values[groups.argsort(stable=True)]
    return torch.segment_reduce(ordered, "sum", lengths=groups.bincount())
