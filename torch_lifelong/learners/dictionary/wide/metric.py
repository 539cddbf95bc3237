"""The metric in which a task's own ridge is measured."""

from typing import NamedTuple

import torch
from torch import Tensor

# The metric has at most this many axes, and treats all other directions alike.
MOST_AXES = 256
# The scatter is shrunk toward a sphere of this many times its own mean variance, and further by
# SHRINKAGE_ROWS rows for each feature.
SHRINKAGE, SHRINKAGE_ROWS = 1.0, 2.0


class Metric(NamedTuple):
    """A symmetric map that shortens the directions in which rows of one class differ most."""

    axes: Tensor  # (m, d), orthonormal
    cuts: Tensor  # (m,) the share by which each axis is shortened

    @classmethod
    def plain(cls, like: Tensor) -> "Metric":
        """Return the identity, for rows as wide as ``like``."""
        return cls(like.new_zeros(0, like.shape[-1]), like.new_zeros(0))

    @classmethod
    def of(cls, deviations: Tensor, dof: float) -> "Metric":
        """Whiten by the shrunk scatter of ``deviations`` ``(n, d)`` about their class means."""
        n_features = deviations.shape[1]
        if dof < 1 or not deviations.any():
            return cls.plain(deviations)
        variances, axes = spectrum(deviations)
        variances = variances * (n_features / variances.sum())
        kept = min(len(variances), MOST_AXES, int(dof))
        rest = variances[kept:].sum() / max(n_features - kept, 1)
        sphere = SHRINKAGE + SHRINKAGE_ROWS * n_features / dof
        return cls(axes[:kept], 1 - ((rest + sphere) / (variances[:kept] + sphere)).sqrt())

    def weakened(self, strength: float) -> "Metric":
        """Raise the map to a power between 0, which is the identity, and 1."""
        if not strength:
            return Metric.plain(self.axes)
        return self._replace(cuts=1 - (1 - self.cuts) ** strength)

    def gram(self, rows: Tensor) -> Tensor:
        """Return the inner products ``(..., n, n)`` of the mapped rows."""
        along = rows @ self.axes.T
        return rows @ rows.mT - (along * (self.cuts * (2 - self.cuts))) @ along.mT

    def __call__(self, rows: Tensor) -> Tensor:
        """Map rows ``(..., d)``."""
        return rows - (rows @ self.axes.T * self.cuts) @ self.axes


def spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues of ``rows' rows``, largest first, and their eigenvectors as rows.

    There are no more than the rows. An eigenvalue that is only rounding has a vector of zeros.
    """
    is_wide = rows.shape[0] < rows.shape[1]
    values, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    values, vectors = values.flip(0), vectors.T.flip(0)
    is_real = values > 1e-10 * values[:1]
    if is_wide:
        vectors = values.rsqrt()[:, None] * (vectors @ rows)
    return values.where(is_real, 0.0), vectors.where(is_real[:, None], 0.0)
