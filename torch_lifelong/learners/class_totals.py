"""The running totals of a ridge classifier, and the classifier that they give."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.ridge_path import gram, inverse_trace, ridge_path
from torch_lifelong.numerics.summary import exact_mean

# The penalties tried, as powers of ten of the features' summed variance.
PENALTIES = (-4.0, 2.0, 25)
# The totals are kept as a factor while the rows number at most this share of the features.
FEW_ROWS = 2 / 3
# New rows are merged into this many rows of the factor at a time.
PANEL = 128


class Totals(NamedTuple):
    """The moments of ``[features, indicators]``, with labels in order of arrival.

    While rows are few, ``scatter`` and ``cross`` are the two parts ``[F, T]`` of a triangular
    factor with one row for each row learned. The moments are then ``F.T @ F`` and ``F.T @ T``.
    """

    counts: Tensor  # (labels,)
    mean: Tensor  # (d,)
    scatter: Tensor  # (d, d) about the mean, or (n, d)
    cross: Tensor  # (d, labels) likewise, or (n, labels)

    @classmethod
    def empty(cls, like: Tensor) -> "Totals":
        """Return the totals of no rows, for features such as ``like`` ``(n, d)``."""
        width = like.shape[1]
        return cls(*(like.new_zeros(shape) for shape in (0, width, (0, width), (0, 0))))

    @property
    def is_factored(self) -> bool:
        """Whether it holds a factor of the moments, and not the moments."""
        return len(self.scatter) < len(self.mean)

    def plus(self, features: Tensor, indicators: Tensor) -> "Totals":
        """Add rows ``(n, d)``. Their indicators ``(n, labels)`` start with the known labels."""
        width, more = len(self.mean), (0, indicators.shape[1] - len(self.counts))
        scatter, cross, counts = self.scatter, pad(self.cross, more), pad(self.counts, more)
        rows = torch.cat([features, indicators], 1)
        n_old, n_new, mean = counts.sum(), len(rows), exact_mean(rows)
        gap = mean - torch.cat([self.mean, counts / n_old.clamp_min(1)])
        # Centred rows sum to zero, so this shift adds just the scatter between the two means.
        rows.sub_(mean).add_(gap * (n_old / (n_old + n_new)).sqrt())
        if self.is_factored and len(scatter) + n_new <= FEW_ROWS * width:
            factor = _extended(torch.cat([scatter, cross], 1), rows)
            scatter, cross = factor[:, :width], factor[:, width:]
        else:
            if self.is_factored:
                scatter, cross = gram(scatter), scatter.T @ cross
            centred = rows[:, :width]
            scatter, cross = gram(centred).add_(scatter), cross + centred.T @ rows[:, width:]
        mean = self.mean + gap[:width] * (n_new / (n_old + n_new))
        return Totals(counts + indicators.sum(0), mean, scatter, cross)

    def weights(self, penalty: float | None) -> Tensor:
        """Return the logits' weights ``(1 + d, labels)``: the ridge fit over its error variance.

        With no ``penalty``, the one with the least generalised cross-validation error is used.
        """
        n = self.counts.sum()
        matrix = gram(self.scatter.T) if self.is_factored else self.scatter.clone()
        variance = matrix.trace() / n + 1e-100
        if penalty is None:
            ridges = variance * torch.logspace(*PENALTIES, dtype=n.dtype, device=n.device)
            error, best = self._error(ridges, *ridge_path(matrix, self.cross, ridges)).min(0)
            ridge = ridges[best]
        else:
            ridge = variance * penalty
        factor = cholesky(matrix, ridge)
        solution = torch.cholesky_solve(self.cross, factor)
        if penalty is not None:
            freedom = len(factor) - ridge * inverse_trace(factor)
            sums = (self.cross * solution).sum(), solution.square().sum()
            error = self._error(ridge, *sums, freedom)
        slopes = self.scatter.T @ solution if self.is_factored else solution
        weights = torch.cat([self.counts[None] / n, slopes])
        return weights * self.counts.count_nonzero() / error.clamp_max(1)

    def _error(self, ridges: Tensor, products: Tensor, squares: Tensor, freedom: Tensor) -> Tensor:
        """Return the generalised cross-validation error, from what ``ridge_path`` gives."""
        n = self.counts.sum()
        if self.is_factored:
            explained = self.cross.square().sum() - ridges.square() * squares
        else:
            explained = products + ridges * squares
        residual = (n - self.counts.square().sum() / n - explained).clamp_min(0) + 1e-3
        return n * residual / (n - 1 - freedom).clamp_min(1e-9).square()


def _extended(factor: Tensor, rows: Tensor) -> Tensor:
    """Return the triangle of the QR factorisation of ``factor`` over ``rows``, overwriting both.

    The old factor is triangular already, so the time is linear in its number of rows.
    """
    for start in range(0, len(factor), PANEL):
        panel = factor[start : start + PANEL, start:]
        stacked, size = torch.cat([panel, rows[:, start:]]), len(panel)
        rotated = torch.ormqr(*torch.geqrf(stacked[:, :size]), stacked, transpose=True)
        panel.copy_(rotated[:size].triu())
        rows[:, start:] = rotated[size:]
    last = torch.linalg.qr(rows[:, len(factor) :], mode="r").R
    return torch.cat([factor, pad(last, (len(factor), 0))])
