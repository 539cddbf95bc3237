"""Finding cells so far from the rest of their column that they are probably data-entry errors."""

import torch
from torch import Tensor

from torch_lifelong.core.schema import Schema

GAP_RATIO = 8  # A tail is cut where a value is this many times as far from the median as the last.
MARGIN = 3  # A value is in bounds up to this many times its column's range beyond that range.
LEAST_TAIL = 5  # Fewer rows than this beyond a gap are always taken as errors.
TAIL_STD = 3.0  # More are true values if their targets differ from the others' by this much.


def outlier_bounds_of(schema: Schema, x: Tensor, y: Tensor) -> Tensor:
    """Return bounds ``(2, d)`` ``MARGIN`` ranges beyond each column's range, ignoring far tails.

    A mistyped cell's row has an ordinary target ``y``. So a far tail is kept if the ranks of its
    targets are ``TAIL_STD`` standard errors from the middle.
    """
    n, (ordered, order) = len(x), (part.T for part in x.T.contiguous().sort(dim=1, stable=True))
    median = ordered[n // 2]
    n_tail = min(n // 50 + 1, n // 8)
    width = ordered[n - 1 - n_tail] - ordered[n_tail]
    sorted_y = y.sort().values
    ranks = (torch.searchsorted(sorted_y, y) + torch.searchsorted(sorted_y, y, right=True)).to(x)
    ranks = (ranks - ranks.mean()) / ranks.std(correction=0).clamp_min(1e-300)
    n_beyond = torch.arange(n_tail, 0, -1, device=x.device)[:, None].to(x)
    ends = []
    for rows in (order[: n_tail + 1].flip(0), order[n - 1 - n_tail :]):
        tail = x.gather(0, rows)
        distances = (tail - median).abs().maximum(width / 2)
        jumps = (distances[1:] > GAP_RATIO * distances[:-1]) & (distances[:-1] > 0)
        errors = ranks[rows[1:]].flip(0).cumsum(0).flip(0).abs() / n_beyond.sqrt()
        jumps &= (n_beyond < LEAST_TAIL) | (errors < TAIL_STD)
        ends.append(tail.gather(0, (jumps.cumsum(0) == 0).sum(0, keepdim=True))[0])
    low, high = ends
    margin = (MARGIN * (high - low)).where(high > low, torch.inf)
    margin[[column for column in (*schema.roles[1:], *schema.coded) if column is not None]] = (
        torch.inf
    )
    return torch.stack([low - margin, high + margin])


def target_bounds(y: Tensor) -> Tensor:
    """Return the bounds ``(2,)`` beyond which a target is one of a few data-entry errors."""
    return outlier_bounds_of(Schema(), y[:, None], y)[:, 0]


def without_errors(y: Tensor, bounds: Tensor) -> Tensor:
    """Put the nearest end of the true targets' range in place of those beyond ``target_bounds``."""
    low, high = bounds
    margin = (high - low) * MARGIN / (2 * MARGIN + 1)
    return y.where(y >= low, low + margin).where(y <= high, high - margin)


def weights_of(schema: Schema, outlier_bounds: Tensor, x: Tensor) -> Tensor:
    """Return the weights of rows ``(..., d)``, with 0 for a row that has a cell out of bounds."""
    excess = x.clamp(*outlier_bounds).sub_(x).abs_().sum(-1)
    return schema.column("weight", x) * (excess == 0)
