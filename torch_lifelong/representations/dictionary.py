"""Linear features whose atoms lie on the unit sphere."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from torch_lifelong.errors import require_count
from torch_lifelong.utils.random import RandomStream


class Dictionary(nn.Module):
    """The family ``z = x @ atoms``, with each atom uniform on the unit sphere under the prior.

    Args:
        n_components: The number of atoms, k.
        intercept: Add a constant feature, so that each task has its own level.
    """

    def __init__(self, n_components: int = 2, *, intercept: bool = False) -> None:
        super().__init__()
        require_count("n_components", n_components)
        self.n_components, self.intercept = n_components, intercept

    def forward(self, x: Tensor, atoms: Tensor) -> Tensor:
        """Map rows ``(n, d)`` by dictionaries ``(..., d, k)`` to features ``(..., n, width)``."""
        return self.inputs(x) @ self.matrix(atoms)

    def inputs(self, x: Tensor) -> Tensor:
        """Return the rows with any constant column, so that the features are linear in them."""
        return pad(x, (0, 1), value=1.0) if self.intercept else x

    def matrix(self, atoms: Tensor) -> Tensor:
        """Return the linear maps from ``inputs`` to features."""
        if not self.intercept:
            return atoms
        matrix = pad(atoms, (0, 1, 0, 1))
        matrix[..., -1, -1].fill_(1)
        return matrix

    def draw(self, count: int, n_features: int, draws: RandomStream) -> Tensor:
        """Draw ``(count, d, k)`` from the prior."""
        return normalize(draws.normal(count, n_features, self.n_components), dim=-2)


def tangent(atoms: Tensor, vectors: Tensor) -> Tensor:
    """Remove from each of ``vectors`` ``(..., d, k)`` its part along its atom."""
    return torch.addcmul(vectors, atoms, (atoms * vectors).sum(-2, keepdim=True), value=-1)
