"""Cells so far from all others in their column that they are taken for slips."""

import torch
from torch import Tensor

from torch_lifelong.core.schema import Schema

# A value is apart if it is this many times as far from the median as the one before it.
JUMP = 8


def fences_of(schema: Schema, x: Tensor) -> Tensor:
    """Return ``(2, d)``: three ranges beyond each column's range, a few values far apart aside."""
    ordered, n, ends = x.sort(0).values, len(x), []
    middle, few = ordered[n // 2], min(n // 50 + 1, n // 8)
    width = ordered[n - 1 - few] - ordered[few]
    for tail in (ordered[: few + 1].flip(0), ordered[n - 1 - few :]):
        reach = (tail - middle).abs().maximum(width / 2)
        jumps = (reach[1:] > JUMP * reach[:-1]) & (reach[:-1] > 0)
        ends.append(tail.gather(0, (jumps.cumsum(0) == 0).sum(0, keepdim=True))[0])
    low, high = ends
    margin = (3 * (high - low)).where(high > low, torch.inf)
    margin[[each for each in schema.roles[1:] if each is not None]] = torch.inf
    return torch.stack([low - margin, high + margin])


def without_time(schema: Schema, fences: Tensor) -> Tensor:
    """Open the fences of the time, which moves on after a refit."""
    opened = fences.clone()
    if schema.time is not None:
        opened[0, schema.time], opened[1, schema.time] = -torch.inf, torch.inf
    return opened


def weights_of(schema: Schema, fences: Tensor, x: Tensor) -> Tensor:
    """Return the weights of rows ``(..., d)``, which are 0 for those with a cell beyond a fence."""
    return schema.column("weight", x) * (x == x.clamp(*fences)).all(-1)
