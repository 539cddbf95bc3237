"""Finding cells so far from the rest of their column that they are probably data-entry errors."""

import torch
from torch import Tensor

from torch_lifelong.core.schema import Schema

GAP_RATIO = 8  # A tail is cut where a value is this many times as far from the median as the last.


def outlier_bounds_of(schema: Schema, x: Tensor) -> Tensor:
    """Return bounds ``(2, d)`` three ranges beyond each column's range, ignoring far tails."""
    ordered, n = x.sort(0).values, len(x)
    median = ordered[n // 2]
    n_tail = min(n // 50 + 1, n // 8)
    width = ordered[n - 1 - n_tail] - ordered[n_tail]
    ends = []
    for tail in (ordered[: n_tail + 1].flip(0), ordered[n - 1 - n_tail :]):
        distances = (tail - median).abs().maximum(width / 2)
        jumps = (distances[1:] > GAP_RATIO * distances[:-1]) & (distances[:-1] > 0)
        ends.append(tail.gather(0, (jumps.cumsum(0) == 0).sum(0, keepdim=True))[0])
    low, high = ends
    margin = (3 * (high - low)).where(high > low, torch.inf)
    margin[[column for column in schema.roles[1:] if column is not None]] = torch.inf
    return torch.stack([low - margin, high + margin])


def weights_of(schema: Schema, outlier_bounds: Tensor, x: Tensor) -> Tensor:
    """Return the weights of rows ``(..., d)``, with 0 for a row that has a cell out of bounds."""
    return schema.column("weight", x) * (x == x.clamp(*outlier_bounds)).all(-1)
