"""How much a candidate's rows would tell about Gaussian shared parameters."""

import torch
from torch import Tensor

from torch_lifelong.numerics.linalg import cholesky, whiten

# The most numbers in one intermediate result; more candidates than fit are taken in turns.
MOST_NUMBERS = 2**21


def half_logdet(gram: Tensor) -> Tensor:
    """Return ``logdet(I + gram) / 2`` for semidefinite ``(..., m, m)``, which is overwritten."""
    return cholesky(gram).diagonal(dim1=-2, dim2=-1).log().sum(-1)


def given(covariance: Tensor, view: Tensor, blur: Tensor | None = None) -> Tensor:
    """Return what is left of a covariance once ``view @ parameters``, plus ``blur``, is known.

    A candidate's gain less its gain under this is what it tells about that view.
    """
    seen = view @ covariance
    total = seen @ view.T if blur is None else seen @ view.T + blur
    explained = whiten(cholesky(total, 1e-10 * total.diagonal().mean() + 1e-300), seen)
    # The sliver that is kept makes up for rounding, which could leave it indefinite.
    return covariance - (1 - 1e-7) * explained.T @ explained


def basis_gain(covariance: Tensor, factors: Tensor, codes: Tensor) -> Tensor:
    """Return ``[logdet(A + sum ss' kron R'R) - logdet A] / 2`` for each candidate.

    By the determinant lemma that is a determinant only as large as the candidate's rows.

    Args:
        covariance: The inverse of ``A``, ``(k d, k d)``.
        factors: ``R``, ``(candidates, r, d)``.
        codes: ``s``, ``(candidates, columns, k)``.
    """
    (_, r, d), (_, columns, k) = factors.shape, codes.shape
    blocks = covariance.view(k, d, k, d).transpose(1, 2).reshape(k * k, d * d)
    size = max(MOST_NUMBERS // (columns * max(d, 1)) ** 2, 1)
    gains = []
    for factor, code in zip(factors.split(size), codes.split(size), strict=True):
        products = (code[:, :, None, :, None] * code[:, None, :, None, :]).flatten(3)
        slopes = (products @ blocks).unflatten(3, (d, d))  # the covariance of each pair of columns
        gram = factor[:, None, None] @ slopes @ factor.mT[:, None, None]
        gains.append(half_logdet(gram.transpose(2, 3).reshape(len(code), columns * r, columns * r)))
    return torch.cat(gains)
