"""How much less a row tells of its target when a feature is missing.

A row with a gap also varies by what the feature would have explained. If it counted like a complete
row, that would blur the fit and widen the intervals of all rows.
"""

import torch
from torch import Tensor

from torch_lifelong.core.schema import MISSING
from torch_lifelong.numerics.batches import group_sums
from torch_lifelong.numerics.linalg import cholesky, whiten

STEPS = 8  # The rounds of fitting a linear model with weights, and then the weights to its errors.
PRIOR_ROWS = 1.0  # The weight of the prior that a gap adds nothing.
LEAST_ADDED = 0.5  # A gap that adds less than this share of a complete row's variance is ignored.
MOST_ADDED = 1e6


def variances(features: Tensor, x: Tensor, y: Tensor, tasks: Tensor) -> Tensor:
    """Return ``(d,)``: what a gap in each column of ``x`` adds to a complete row's variance of 1.

    They are fitted to the errors of a ridge on standardised ``features``, with a
    level for each of the ``tasks``. The result is empty if no gap matters.
    """
    is_gap = (x == MISSING).to(x)
    columns = is_gap.any(0).nonzero()[:, 0]
    if not len(columns):
        return x.new_empty(0)
    is_gap, n_tasks = is_gap[:, columns], int(tasks.max()) + 1
    both = torch.cat([features, (y - y.mean())[:, None]], 1)
    added = torch.ones_like(is_gap[0])
    for _ in range(STEPS):
        weights = 1 / (1 + is_gap @ added)
        totals = group_sums(weights, tasks, n_tasks)[tasks] + 0.1
        levels = group_sums(both * weights[:, None], tasks, n_tasks)[tasks] / totals[:, None]
        design, target = ((both - levels) * weights.sqrt()[:, None]).split(
            [features.shape[1], 1], 1
        )
        half = whiten(cholesky(design.T @ design, 0.01), design.T)
        free = (1 - half.square().sum(0) - weights / totals).clamp_min(1e-6)
        squares = (target - half.T @ (half @ target))[:, 0].square()
        # MacKay's step: each part of the variance is scaled by its errors over their freedom.
        shares = torch.cat([torch.ones_like(is_gap[:, :1]), is_gap * added], 1) * weights[:, None]
        noise = (squares @ shares[:, 0] / (free @ shares[:, 0])).clamp_min(1e-300)
        factors = (squares @ shares[:, 1:] / noise + PRIOR_ROWS / 2) / (
            free @ shares[:, 1:] + PRIOR_ROWS
        )
        added = (added * factors).clamp_max(MOST_ADDED)
    added = added.where(added > LEAST_ADDED, 0.0)
    return x.new_zeros(x.shape[1]).index_copy(0, columns, added) if added.any() else x.new_empty(0)
