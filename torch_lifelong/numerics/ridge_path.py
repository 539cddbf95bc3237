"""What a ridge regression needs of one wide matrix, at one penalty or at many."""

import numpy as np
import scipy
import torch
from torch import Tensor

from torch_lifelong.numerics.linalg import whiten

# Wide products and solves take this many columns at a time, to skip the triangle they do not need.
BLOCK = 512


def gram(columns: Tensor) -> Tensor:
    """Return ``columns.T @ columns``, computing only one of its triangles."""
    width = columns.shape[1]
    product = columns.new_empty(width, width)
    for start in range(0, width, BLOCK):
        block = columns[:, start : start + BLOCK].T @ columns[:, start:]
        product[start:, start : start + BLOCK] = block.T
        product[start : start + BLOCK, start:] = block
    return product


def inverse_trace(factor: Tensor) -> Tensor:
    """Return the trace of the inverse of ``factor @ factor.T``, for a lower-triangular factor."""
    trace = factor.new_zeros(())
    for start in range(0, len(factor), BLOCK):
        rest = factor[start:, start:]
        units = torch.eye(len(rest), min(BLOCK, len(rest)), dtype=rest.dtype, device=rest.device)
        trace += whiten(rest, units).square().sum()
    return trace


def ridge_path(matrix: Tensor, right: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Describe the solution ``w`` of ``(matrix + ridge I) w = right`` for each of the ``ridges``.

    On the CPU, the semidefinite ``matrix`` ``(m, m)`` is only reduced to a tridiagonal one. That
    is exact too, and spares the eigenvectors, which take most of an eigendecomposition's time.

    Returns:
        Three vectors ``(ridges,)``: the sums of ``right * w`` and of ``w * w``, and the degrees of
        freedom, which are the trace of ``matrix (matrix + ridge I)^-1``.
    """
    if matrix.is_cpu and len(matrix) > BLOCK:
        values, products, squares = _tridiagonal_path(matrix, right, ridges)
    else:
        values, vectors = torch.linalg.eigh(matrix)
        gains = 1 / (values.clamp_min(0) + ridges[:, None])
        sizes = (vectors.T @ right).square().sum(1)
        products, squares = gains @ sizes, gains.square() @ sizes
    values = values.clamp_min(0)
    return products, squares, (values / (values + ridges[:, None])).sum(1)


def _tridiagonal_path(
    matrix: Tensor, right: Tensor, ridges: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the eigenvalues, and the two sums of ``ridge_path``."""
    work, _ = scipy.linalg.lapack.dsytrd_lwork(len(matrix), lower=1)
    packed, diagonal, beside, scales, _ = scipy.linalg.lapack.dsytrd(
        matrix.numpy().T, lower=1, lwork=int(work)
    )
    # The reflections leave the first row alone, and are stored as those of a QR factorisation.
    reflections = torch.from_numpy(packed[1:, :-1]), torch.from_numpy(scales)
    rotated = torch.cat([right[:1], torch.ormqr(*reflections, right[1:], transpose=True)]).numpy()
    products, squares = [], []
    for ridge in ridges.tolist():
        bands = np.stack([np.r_[0, beside], diagonal + ridge, np.r_[beside, 0]])
        solution = scipy.linalg.solve_banded((1, 1), bands, rotated)
        products.append(np.sum(rotated * solution))
        squares.append(np.sum(solution * solution))
    values = scipy.linalg.eigvalsh_tridiagonal(diagonal, beside)
    return matrix.new_tensor(values), matrix.new_tensor(products), matrix.new_tensor(squares)
