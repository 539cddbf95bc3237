"""Stacking: combining the members' predictions, with weights fitted to their held-out errors."""

import math
from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.numerics.batches import group_sums

RESAMPLES = 12  # The number of bootstrap draws over which the weights are averaged.
LATER_POWER = 4  # A forecast's weight falls as this power of its squared error in the backtest.
MIN_WEIGHT = 0.05  # A member with no more weight than this gets none.
IDLE_SHARE = 0.001  # A member is idle if it cuts the squared errors by less than this share.
MAX_VARIANCE_RATIO = 2.0  # A member loses weight where its variance is this many times the typical.


def mixed(moments: Tensor, weights: Tensor, is_robust: bool = True) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of a mixture of the members' moments ``(..., 2, members)``.

    If it ``is_robust``, a member loses its weight on a row of which it is far less sure than the
    others are. That lowers the mean where a variance grows with it.
    """
    weights = weights + 1e-12
    if is_robust:
        logs = moments[..., 1, :].clamp_min(1e-300).log()
        typical = (logs * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        weights = weights * (math.log(MAX_VARIANCE_RATIO) + typical - logs).clamp_max(0).exp()
    weights = weights / weights.sum(-1, keepdim=True)
    mean, variance = (moments * weights[..., None, :]).sum(-1).unbind(-1)
    return mean, variance + ((moments[..., 0, :] - mean[..., None]).square() * weights).sum(-1)


def log_density(moments: Tensor, y: Tensor) -> Tensor:
    """Return the log density of ``y``, up to a constant, under a t with 4 degrees of freedom."""
    mean, variance = moments[..., 0], moments[..., 1].clamp_min(1e-300)
    return -variance.log() / 2 - 2.5 * ((y - mean).square() / variance / 4).log1p()


def simplex_weights(
    means: Tensor,
    y: Tensor,
    weights: Tensor,
    tasks: Tensor,
    likelihood: Likelihood,
    rule: Callable[[np.ndarray], np.ndarray],
    is_robust: bool = True,
) -> Tensor:
    """Weigh the members by a ``rule`` on the Gram matrix of the errors of means ``(n, members)``.

    The weights are averaged over a Bayesian bootstrap of the tasks, so few tasks give even ones.
    If it ``is_robust``, tasks with large errors count for less.
    """
    errors, n_members = means - y[:, None], means.shape[1]
    tasks, sizes = tasks.unique(return_inverse=True, return_counts=True)[1:]
    share = means.new_full((n_members,), 1 / n_members)
    min_variance = y.mean().abs().clamp(1e-9, 1) / 100
    draws = np.random.default_rng(0).exponential(size=(RESAMPLES, len(sizes)))
    for _ in range(1 if likelihood.is_gaussian else 2):
        precision = weights / likelihood.variance(means @ share).maximum(min_variance)
        squares = (
            group_sums(errors.square() * precision[:, None], tasks, len(sizes)) / sizes[:, None]
        )
        if is_robust:
            precision = precision * _tempering(squares.quantile(0.5, 1))[tasks]
        products = errors[:, :, None] * errors[:, None] * precision[:, None, None]
        grams = group_sums(products, tasks, len(sizes))
        resampled = np.tensordot(draws, grams.numpy(force=True), 1)
        share = means.new_tensor(np.mean([rule(gram) for gram in resampled], 0))
    share = share * (share > MIN_WEIGHT)
    return share / share.sum()


def without_idle_last(share: Tensor, means: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Give the last member's share to the others, unless that adds to the errors."""
    rest = pad(share[:-1], (0, 1))
    if not rest.any():
        return share
    both = torch.stack([share, rest / rest.sum()])
    losses = (both @ means.T - y).square() @ weights
    return both[int(losses[1] < (1 + IDLE_SHARE) * losses[0])]


def _tempering(squares: Tensor) -> Tensor:
    """Return weights under which a task counts by its RMSE, up to a cap, and not by its MSE."""
    squares = squares.clamp_min(1e-300)
    most = 9 * squares.topk(min(len(squares) // 50 + 2, len(squares))).values[-1]
    return ((most / squares).clamp_max(1) / (squares + squares.median())).sqrt()


def least_squares(gram: np.ndarray, ridge: float) -> np.ndarray:
    """Minimise ``w' gram w`` on the simplex. A member's penalty is its error times ``ridge``."""
    gram = (gram + gram.T) / max(gram.diagonal().max(), 1e-300)
    root = np.linalg.cholesky(gram + np.diag((ridge + 1e-9) * gram.diagonal().clip(0) + 1e-12)).T
    weights: np.ndarray = scipy.optimize.nnls(root, np.linalg.solve(root.T, np.ones(len(gram))))[0]
    return weights / weights.sum()


def by_own_error(gram: np.ndarray) -> np.ndarray:
    """Weigh members by their own errors only, as biases that cancel in one period may not later."""
    squares = gram.diagonal().clip(1e-300)
    weights: np.ndarray = (squares.min() / squares) ** LATER_POWER
    return weights / weights.sum()
