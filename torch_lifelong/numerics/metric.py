"""Ridge regression in a learned metric ``D``, after Denevi, Ciliberto, Stamos and Pontil.

For centred rows ``X`` (or a factor of their Gram matrix), ``M = X D X' + n I``.
"""

import torch
from torch import Tensor

from torch_lifelong.numerics.linalg import cholesky


def metric_slopes(metric: Tensor, factor: Tensor, target: Tensor, n_rows: Tensor) -> Tensor:
    """Return ``D X' M^-1 y`` ``(d, 1)``, for ``(d, d)``, ``(r, d)`` and ``(r, 1)``."""
    root = cholesky(factor @ metric @ factor.T, n_rows)
    return metric @ (factor.T @ torch.cholesky_solve(target, root))


def metric_gradient(metric: Tensor, factor: Tensor, target: Tensor, n_rows: Tensor) -> Tensor:
    """Return the gradient ``(d, d)`` of that fit's mean squared error, ``n |M^-1 y|^2``."""
    root = cholesky(factor @ metric @ factor.T, n_rows)
    once = torch.cholesky_solve(target, root)
    half = (factor.T @ once) @ (factor.T @ torch.cholesky_solve(once, root)).T
    return -n_rows * (half + half.T)


def project_trace(matrix: Tensor, trace: float) -> Tensor:
    """Return the nearest semidefinite matrix whose trace is at most ``trace``."""
    if not matrix.numel():
        return matrix
    values, vectors = torch.linalg.eigh(matrix)
    excess = values.flip(0).cumsum(0) - trace
    shift = (excess / torch.ones_like(values).cumsum(0)).max().clamp_min(0)
    return (vectors * (values - shift).clamp_min(0)) @ vectors.T
