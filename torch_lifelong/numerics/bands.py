"""A prior on wide slopes: a variance for each band of their leading axes, and one for the rest.

Variances are relative to the noise. Nothing here forms a ``d x d`` matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.moments import TINY

SIZES = (4, 12, 48)
# Before any task, the features are believed to explain this many times what the noise does.
SIGNAL = 4.0


class Bands(NamedTuple):
    """The prior, and the running totals that it is estimated from."""

    axes: Tensor  # (sum(SIZES), d) orthonormal rows, or zero while there are too few
    lengths: Tensor  # (sum(SIZES),) of all slopes so far, along the axes
    variances: Tensor  # (bands,)
    noise: Tensor  # ()
    squares: Tensor  # (bands + 1,) of the slopes, and then of the residuals
    freedom: Tensor  # (bands + 1,)

    @classmethod
    def initial(cls, n_features: int, variance: Tensor) -> "Bands":
        """Return the belief before any task, given the variance of the response."""
        zeros, count = variance.new_zeros, len(SIZES) + 1
        return cls(
            zeros(sum(SIZES), n_features),
            zeros(sum(SIZES)),
            zeros(count) + SIGNAL / n_features,
            variance / (1 + SIGNAL) + TINY,
            zeros(count + 1),
            zeros(count + 1),
        )

    def dimensions(self) -> Tensor:
        """Return ``(bands,)``, the number of axes in each."""
        return self.noise.new_tensor([*SIZES, max(self.axes.shape[1] - sum(SIZES), 1)])

    def split(self, rows: Tensor) -> list[Tensor]:
        """Return each band's part of rows ``(n, d)``."""
        along = rows @ self.axes.T
        return [*along.split(list(SIZES), 1), rows - along @ self.axes]

    def grams(self, rows: Tensor) -> Tensor:
        """Return ``(bands, n, n)``."""
        return torch.stack([part @ part.T for part in self.split(rows)])

    def times(self, variances: Tensor, rows: Tensor) -> Tensor:
        """Multiply rows ``(n, d)`` by the covariance that has these ``variances`` ``(bands,)``."""
        parts = [part * value for part, value in zip(self.split(rows), variances, strict=True)]
        return torch.addmm(parts[-1], torch.cat(parts[:-1], 1), self.axes)

    def refitted(self, grams: Tensor, response: Tensor, n_rows: Tensor, keep: float) -> "Bands":
        """Add a task to the totals, of which ``keep`` stays, by MacKay's fixed point.

        The task must not be in the axes yet, or they would seem to explain it.
        """
        bands, columns = self, response.shape[1]
        for _ in range(3 if keep else 12):
            variances = bands.variances
            inverse = torch.cholesky_inverse(cholesky(torch.tensordot(variances, grams, 1)))
            residuals = inverse @ response
            sizes = variances.square() * (grams @ residuals * residuals).sum((1, 2))
            used = variances * (grams * inverse).sum((1, 2))
            squares = keep * self.squares + torch.cat([sizes, residuals.square().sum()[None]])
            left = (n_rows - used.sum()).clamp_min(0)[None]
            dof = keep * self.freedom + columns * torch.cat([used, left])
            noise = (squares[-1] + self.noise) / (dof[-1] + 1) + 1e-12 * squares.sum() + TINY
            # The rest leans on the first belief, and each band on the rest.
            rest = (squares[-2] / noise + SIGNAL / self.axes.shape[1]) / (dof[-2] + 1)
            variances = (squares[:-1] / noise + rest) / (dof[:-1] + 1)
            bands = Bands(self.axes, self.lengths, variances, noise, squares, dof)
        return bands

    def turned(self, slopes: Tensor) -> "Bands":
        """Bring ``slopes`` ``(columns, d)`` into the axes, by an incremental SVD."""
        rows, count = torch.cat([self.lengths[:, None] * self.axes, slopes]), len(self.axes)
        axes, lengths, _ = torch.linalg.svd(rows.T, full_matrices=False)
        lengths = pad(lengths, (0, count))[:count]
        axes = pad(axes.T, (0, 0, 0, count))[:count]
        return self._replace(axes=axes * (lengths > 1e-7 * lengths[0])[:, None], lengths=lengths)
