"""Fixed random projections, as ready-made members of a bank."""

from functools import lru_cache

import numpy as np
from torch import Tensor, nn

from torch_lifelong.errors import require_count
from torch_lifelong.utils.random import lasting_normal


class Projection(nn.Module):
    """One draw from the dictionary's prior, for inputs of any width."""

    def __init__(self, n_components: int = 2, seed: int = 0) -> None:
        super().__init__()
        require_count("n_components", n_components)
        require_count("seed", seed, least=0)
        self.n_components, self.seed = n_components, seed

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(n, d)`` to ``(n, n_components)``."""
        return x @ x.new_tensor(_atoms(x.shape[-1], self.n_components, self.seed))

    def extra_repr(self) -> str:
        """Show the arguments."""
        return f"{self.n_components}, seed={self.seed}"


def projections(count: int, n_components: int = 2, *, identity: bool = True) -> list[nn.Module]:
    """Return ``count`` projections, after the raw features if ``identity``."""
    require_count("count", count)
    members: list[nn.Module] = [Projection(n_components, seed) for seed in range(count)]
    return [nn.Identity(), *members] if identity else members


@lru_cache(maxsize=1024)
def _atoms(width: int, n_components: int, seed: int) -> np.ndarray:
    atoms = lasting_normal(seed, width, n_components)
    return atoms / np.linalg.norm(atoms, axis=0)
