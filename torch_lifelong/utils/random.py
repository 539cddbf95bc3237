"""Random streams that are determined by a seed and a position in the run, so need no saving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torch_lifelong.errors import require_count


class RandomStream:
    """Random tensors, drawn on the CPU and then moved to the device and dtype of ``like``."""

    def __init__(self, like: Tensor, *key: int) -> None:
        self._like = like
        self._random = np.random.default_rng(key)
        self._part: tuple[int, slice] | None = None

    def narrow(self, size: int, part: slice) -> None:
        """From now on, draw ``size`` along the first dimension but return only a slice of it."""
        self._part = (size, part)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal numbers."""
        return self._draw(self._random.standard_normal, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Draw numbers between 0 and 1."""
        return self._draw(self._random.random, shape)

    def _draw(self, draw: Callable[..., np.ndarray], shape: tuple[int, ...]) -> Tensor:
        if self._part is None:
            return self._like.new_tensor(draw(shape))
        size, part = self._part
        return self._like.new_tensor(draw((size, *shape[1:]))[part])


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Turn uniform numbers ``(..., m)`` into indices with the probabilities ``(..., n)``."""
    edges = weights.cumsum(-1)[..., :-1].contiguous()
    return torch.searchsorted(edges, uniform.contiguous(), right=True)


def lasting_normal(seed: int, *shape: int) -> np.ndarray:
    """Draw standard normal numbers that a saved model can draw again.

    NumPy promises that this older generator's stream never changes.
    """
    return np.random.RandomState(seed).standard_normal(shape)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for a block, and then restore its earlier state."""
    require_count("seed", seed, least=0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
