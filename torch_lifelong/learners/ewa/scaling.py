"""Scaling a target by the rows that came before it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scale(NamedTuple):
    """The moments of the targets revealed so far; or of each prefix, as vectors."""

    n_rows: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> "Scale":
        """Return the scale of no rows, which changes nothing."""
        return cls(like.new_zeros(()), like.new_zeros(()), like.new_ones(()))

    def along(self, y: Tensor) -> tuple["Scale", "Scale"]:
        """Return the scale before each of the targets ``(n,)``, and the one after them all."""
        origin = torch.where(self.n_rows > 0, self.mean, y[0])
        shifted = y - origin
        counts = self.n_rows + torch.ones_like(y).cumsum(0)
        means = shifted.cumsum(0) / counts
        variances = (self.n_rows * self.variance + shifted.square().cumsum(0)) / counts - means**2
        after = (counts, origin + means, variances.clamp_min(0))
        before = (torch.cat([old[None], new[:-1]]) for old, new in zip(self, after, strict=True))
        return Scale(*before), Scale(*(values[-1] for values in after))

    def apply(self, y: Tensor) -> Tensor:
        """Standardise targets. Until some have varied, all become zero."""
        varied = (self.variance > 0) & (self.n_rows > 0)
        return torch.where(varied, (y - self.mean) * self.variance.rsqrt(), 0.0)

    def undo(self, scaled: Tensor) -> Tensor:
        """Return to the units of the target."""
        return self.mean + self.variance.sqrt() * scaled
