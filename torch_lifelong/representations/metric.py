"""A metric on one backbone's features, learned from the classes of all tasks so far."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torch_lifelong.numerics.summary import exact_mean

# This many leading directions of the scatter within classes are kept.
RANK = 128
# Rows are folded into them this many at a time, so the time is linear in the rows.
CHUNK = 256


class Metric(NamedTuple):
    """The mean of all rows, and how their directions from it vary within a class.

    That variation says nothing about the class, so ``whitened`` plays it down. The covariance is
    shrunk toward a sphere by as many pseudo-rows as there are features.
    """

    n_rows: Tensor  # ()
    mean: Tensor  # (d,)
    axes: Tensor  # (k, d) orthogonal rows, with axes.T @ axes close to the scatter
    trace: Tensor  # () of the whole scatter
    freedom: Tensor  # () the rows less the classes

    @classmethod
    def empty(cls, like: Tensor) -> "Metric":
        """Return the metric of no rows, for features such as ``like`` ``(n, d)``."""
        width = like.shape[1]
        return cls(*(like.new_zeros(shape) for shape in ((), width, (0, width), (), ())))

    def centred_with(self, x: Tensor) -> "Metric":
        """Count the rows ``(n, d)`` in the mean. This needs no labels."""
        n_rows = self.n_rows + len(x)
        return self._replace(n_rows=n_rows, mean=self.mean.lerp(exact_mean(x), len(x) / n_rows))

    def directions(self, x: Tensor) -> Tensor:
        """Centre rows ``(n, d)`` and scale them to unit length."""
        return normalize(x - self.mean, dim=1)

    def whitened(self, directions: Tensor) -> Tensor:
        """Apply the covariance's inverse square root to ``(n, d)``, and restore unit length."""
        sphere = self.trace / self.freedom.clamp_min(1) + 1e-12
        variances = sphere + self.axes.square().sum(1)
        # This is (1 - sqrt(sphere / variance)) / |axis|^2, in a form that allows an axis of zero.
        shrinkage = 1 / (variances + (sphere * variances).sqrt())
        return normalize(directions - (directions @ self.axes.T * shrinkage) @ self.axes, dim=1)

    def after(self, x: Tensor, groups: Tensor, n_known: int) -> "Metric":
        """Learn from a task's rows ``(n, d)``, of which the first ``n_known`` were learned before.

        ``groups`` ``(n, classes)`` has the indicators of their classes.
        """
        metric = self.centred_with(x[n_known:])
        sizes = [n_known, len(x) - n_known]
        (old, new), (old_groups, new_groups) = (
            metric.directions(x).split(sizes),
            groups.split(sizes),
        )
        n_old, n_new = old_groups.sum(0)[:, None], new_groups.sum(0)[:, None]
        old_means = old_groups.T @ old / n_old.clamp_min(1)
        new_means = new_groups.T @ new / n_new.clamp_min(1)
        # The shift adds the scatter between a class's earlier mean and that of its new rows.
        shifts = (new_means - old_means) * (n_old / (n_old + n_new).clamp_min(1)).sqrt()
        residuals, axes = new - new_groups @ (new_means - shifts), self.axes
        for chunk in residuals.split(CHUNK):
            stacked = torch.cat([axes, chunk])
            vectors = torch.linalg.eigh(stacked @ stacked.T).eigenvectors
            axes = vectors[:, -min(RANK, x.shape[1]) :].T @ stacked
        return metric._replace(
            axes=axes,
            trace=self.trace + residuals.square().sum(),
            freedom=self.freedom + len(new) - ((n_old == 0) & (n_new > 0)).sum(),
        )
