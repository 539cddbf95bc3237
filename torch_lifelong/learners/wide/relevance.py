"""Finding the few columns of a wide table that matter far more than the others.

A ridge regression spreads its prior evenly over hundreds of columns, and so needs many rows to
learn one strong effect. Scaling such a column up gives it a wider prior in every member.
"""

import math

import torch
from torch import Tensor

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.numerics.batches import group_sums

# A column stands out if it explains this many times what the column at the ninth decile does. The
# features of a network seldom do, as a network spreads what it knows over all of them.
STANDING_OUT = 4.0
# It must also be this many standard errors beyond the most that chance gives any column.
MARGIN = 0.7
MOST_ROUNDS = 3  # Each looks at what the columns that were found so far leave of a number.


def explained_shares(z: Tensor, y: Tensor, task: Tensor, likelihood: Likelihood) -> Tensor:
    """Return ``(d,)``: the share of the targets that each outstanding column explains, or else 0.

    Args:
        z: ``(n, d)``.
        y: ``(n,)``, numbers or the positions of classes.
        task: ``(n,)``, in rising order.
        likelihood: The tasks' kind.
    """
    n_tasks = int(task[-1]) + 1
    sizes = task.bincount().to(z)[:, None]

    def centred(values: Tensor) -> Tensor:
        return values - (group_sums(values, task, n_tasks) / sizes)[task]

    z = centred(z)
    squares = group_sums(z.square(), task, n_tasks)
    if likelihood.per_class:
        classes = (task * (int(y.max()) + 1) + y.long()).unique(return_inverse=True)[1]
        counts = classes.bincount().to(z)[:, None]
        between = (group_sums(z, classes, len(counts)).square() / counts).sum(0)
        chance = (len(counts) - n_tasks) / max(len(z) - n_tasks, 1)
        ratios = between / squares.sum(0).clamp_min(1e-30)
        return _outstanding(ratios, chance, len(counts) - n_tasks)

    y = centred(y[:, None]).to(z)
    y = y / (group_sums(y.square(), task, n_tasks) / sizes).sqrt().clamp_min(1e-30)[task]
    shares, first_total = z.new_zeros(z.shape[1]), y.square().sum().clamp_min(1e-30)
    for _ in range(MOST_ROUNDS):
        products, total = group_sums(z * y, task, n_tasks), y.square().sum().clamp_min(1e-30)
        freedom = max(len(z) - n_tasks, 1)
        # One slope for all tasks, and then a slope for each.
        common = products.sum(0).square() / (squares.sum(0) * total).clamp_min(1e-30)
        separate = (products.square() / squares.clamp_min(1e-30)).sum(0) / total
        found = _outstanding(common, 1 / freedom, 1)
        found = found.maximum(_outstanding(separate, n_tasks / freedom, n_tasks)) * (shares == 0)
        if not found.any():
            break
        shares += found * total / first_total
        columns = z[:, shares > 0].double()
        gram = columns.T @ columns
        gram.diagonal().mul_(1 + 1e-6)
        y = y - (columns @ torch.linalg.solve(gram, columns.T @ y.double())).to(y)
    return shares


def _outstanding(ratios: Tensor, chance: float, freedom: int) -> Tensor:
    """Return by how much ratios exceed ``chance``, or 0 where that is not remarkable.

    By chance, a ratio is ``chance`` times a chi-squared variable over its degrees of ``freedom``.
    """
    if not freedom:
        return torch.zeros_like(ratios)
    # The cube root of such a variable is nearly normal (Wilson and Hilferty, 1931).
    deviations, variance = math.sqrt(2 * math.log(len(ratios))) + MARGIN, 2 / (9 * freedom)
    threshold = chance * (1 - variance + deviations * variance**0.5) ** 3
    excess = ratios - chance
    return excess * ((ratios > threshold) & (excess > STANDING_OUT * excess.quantile(0.9)))
