"""Small helpers over ``torch.linalg``."""

import torch
from torch import Tensor


def cholesky(matrix: Tensor, ridge: Tensor | float = 1.0) -> Tensor:
    """Factor ``matrix + diag(ridge)``, overwriting the semidefinite ``matrix`` ``(..., m, m)``.

    The diagonal also grows by a few hundred roundings of itself, so that a singular matrix
    factors even when it dwarfs the ridge.
    """
    slack = 1 + 512 * torch.finfo(matrix.dtype).eps
    matrix.diagonal(dim1=-2, dim2=-1).mul_(slack).add_(ridge)
    return torch.linalg.cholesky(matrix)


def whiten(factor: Tensor, values: Tensor) -> Tensor:
    """Return ``factor^-1 values`` for a lower-triangular factor."""
    return torch.linalg.solve_triangular(factor, values, upper=False)
