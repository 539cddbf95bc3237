"""Features of a kernel: how near a row is to each of some typical rows, its anchors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torch_lifelong.learners.wide.frame import softening_for
from torch_lifelong.learners.wide.sample import Sample, with_constant
from torch_lifelong.numerics.batches import group_sums

KERNEL_AXES = 96  # The kernel reads this many of the principal axes, as the others mostly blur it.
MOST_ANCHORS, ROWS_PER_ANCHOR = 512, 6
CLUSTERING_STEPS = 2  # of k-means
FEWEST_ROWS = 3  # An anchor with fewer rows is dropped, so that none gives a row away.
# A feature falls by a factor of e when the cosine falls by 1 / SHARPNESS standard deviations.
SHARPNESS = 1.1


class Kernel(NamedTuple):
    """Maps the rows' scores along the principal axes to centred features of about unit length."""

    damping: Tensor  # (k,) on each axis, halfway to whitening
    softening: Tensor  # ()
    anchors: Tensor  # (m, 1 + k) directions, times the kernel's inverse width
    centre: Tensor  # (m,)

    @classmethod
    def of(cls, sample: Sample) -> tuple["Kernel", Tensor]:
        """Find anchors by k-means. Also return the sample's features ``(n, m)``."""
        variances = sample.frame.variances[:KERNEL_AXES].float() + 1e-20
        damping = (variances + variances.mean()) ** -0.25
        damping = damping / (variances @ damping.square()).sqrt()
        softening = softening_for((variances * damping.square()).diag())
        rows = normalize(with_constant(sample.scores[:, :KERNEL_AXES] * damping, softening))
        n_anchors = min(len(rows) // ROWS_PER_ANCHOR, MOST_ANCHORS)
        anchors = rows[:: len(rows) // n_anchors][:n_anchors] if n_anchors > 1 else rows[:0]
        for _ in range(CLUSTERING_STEPS if n_anchors > 1 else 0):
            nearest = (rows @ anchors.T).max(1).indices
            sums = group_sums(rows, nearest, len(anchors))
            anchors = normalize(sums[nearest.bincount(minlength=len(sums)) >= FEWEST_ROWS])
        if len(anchors):
            spread = (rows[:512] @ anchors.T).std(1, correction=0).mean()
            anchors = anchors * (SHARPNESS / spread.clamp_min(1e-3))
        features = _nearness(rows, anchors)
        centre = features.mean(0)
        kernel = cls(damping.double(), softening.double(), anchors.double(), centre.double())
        return kernel, features.sub_(centre)

    def features(self, z: Tensor, axes: Tensor) -> Tensor:
        """Return ``(..., m)`` for rows ``(..., d)``, given the frame's principal axes."""
        scores = z @ axes[:, : len(self.damping)]
        rows = torch.cat(
            [torch.ones_like(scores[..., :1]) * self.softening.sqrt(), scores * self.damping], -1
        )
        return _nearness(normalize(rows, dim=-1), self.anchors) - self.centre


def _nearness(rows: Tensor, anchors: Tensor) -> Tensor:
    return normalize((rows @ anchors.T).softmax(-1), dim=-1)
