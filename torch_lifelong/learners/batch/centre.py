"""The centre that tasks' ridge regressions shrink toward, by the PAC-Bayes bound (PL-G).

A task's weights are drawn from ``N(ridge solution, s I)`` against the prior ``N(c, s I)``. The
centre ``c`` is drawn from ``N(centre, v I)`` against the hyperprior ``N(0, HYPERPRIOR I)``.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.numerics.linalg import cholesky

HYPERPRIOR = 10.0
# The grids of the ridge penalty and of s, as powers of ten. The bound pays for searching both.
PENALTIES = (-4.0, 4.0, 33)
VARIANCES = (-3.0, 1.0, 9)


class Rotated(NamedTuple):
    """Tasks whose rows have been turned to be orthogonal, so that any ridge is diagonal."""

    design: Tensor  # (tasks, r, p)
    response: Tensor  # (tasks, r)
    sizes: Tensor  # (tasks, r), the rows' squared norms
    n_rows: Tensor  # (tasks,)

    @classmethod
    def of(cls, design: Tensor, response: Tensor, n_rows: Tensor) -> "Rotated":
        """Turn designs ``(tasks, r, p)`` and responses ``(tasks, r, 1)``."""
        sizes, turn = torch.linalg.eigh(design @ design.mT)
        return cls(turn.mT @ design, (turn.mT @ response)[..., 0], sizes.clamp_min(0), n_rows)

    def likeliest_penalty(self, centre: Tensor, dof: Tensor | None) -> Tensor:
        """Choose from the grid by marginal likelihood. With no ``dof`` the noise is 1."""
        penalties = _grid(PENALTIES, centre)
        kept = 1 / (1 + self.sizes.flatten() / penalties[:, None])
        misfit = kept @ (self.response - self.design @ centre).square().flatten()
        if dof is not None:
            misfit = dof * misfit.clamp_min(1e-300).log()
        # As in `weigh_variances`, a wide prior settles a stream too small to tell.
        return penalties[(kept.log().sum(1) - misfit - (penalties.log() / 4).square()).argmax()]


class Centre(NamedTuple):
    """The minimiser of the bound, and the bound's parts there."""

    mean: Tensor  # (p,)
    variance: Tensor  # () s
    mean_variance: Tensor  # () v
    risk: Tensor  # () the mean squared training error of drawn weights
    bound: Tensor  # () without the terms of `confidence_terms`


def fit_centre(tasks: Rotated, penalty: Tensor) -> Centre:
    """Minimise the bound. For each ``s`` it is quadratic in the centre: one linear solve."""
    n_tasks, _, p = tasks.design.shape
    across, within = _rates(tasks.n_rows)
    variances = _grid(VARIANCES, penalty)
    # What a row's squared distance from the centre adds to the risk, and to the whole bound.
    inverse = 1 / (tasks.sizes + penalty)
    to_risk = ((penalty * inverse).square() / (n_tasks * tasks.n_rows[:, None])).flatten()
    costs = to_risk + within * (tasks.sizes * inverse.square()).flatten() / (2 * variances[:, None])

    design, response = tasks.design.flatten(0, 1), tasks.response.flatten()
    pull = (across + within) / (2 * HYPERPRIOR)
    grams = torch.stack([(design.T * cost) @ design for cost in costs])
    means = torch.cholesky_solve((costs * response @ design)[..., None], cholesky(grams, pull))
    means, sizes = means[..., 0], tasks.sizes.flatten()
    mean_variances = (across + within) * p / (2 * (costs @ sizes + p * pull))

    gaps = (response - means @ design.T).square() + mean_variances[:, None] * sizes
    scatter = variances * (tasks.sizes.sum(1) / tasks.n_rows).mean()
    ratio = mean_variances / HYPERPRIOR
    divergence = (means.square().sum(1) / HYPERPRIOR + p * (ratio - 1 - ratio.log())) / 2
    bounds = (costs * gaps).sum(1) + scatter + (across + within) * divergence
    best = bounds.argmin()
    risks = gaps @ to_risk + scatter
    return Centre(means[best], variances[best], mean_variances[best], risks[best], bounds[best])


def confidence_terms(n_rows: Tensor, delta: float) -> Tensor:
    """Return the rest of a bound that fails with probability ``delta``, over both grids."""
    across, within = _rates(n_rows)
    surprise = math.log(2 * PENALTIES[2] * VARIANCES[2] / delta)
    return (across + within) * surprise + (across + within * len(n_rows)) / 8


def _rates(n_rows: Tensor) -> tuple[float, Tensor]:
    """Return ``1 / sqrt(T)`` and ``1 / (T sqrt(m))``, for the harmonic mean ``m`` of the sizes."""
    return len(n_rows) ** -0.5, n_rows.reciprocal().mean().sqrt() / len(n_rows)


def _grid(powers: tuple[float, float, int], like: Tensor) -> Tensor:
    return torch.logspace(*powers, dtype=like.dtype, device=like.device)
