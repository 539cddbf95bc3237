"""One mixed model of the ensemble: its columns, its shared weights and the prior of its heads."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torch_lifelong.learners.auto.heads import Heads, Posterior, Prior
from torch_lifelong.learners.auto.links import LINKS, LOG, Link
from torch_lifelong.learners.auto.outliers import without_errors
from torch_lifelong.learners.auto.scales import Evidence
from torch_lifelong.numerics.batches import picked

MAX_STEPS = 12  # The most iterations in solving a task's head.
TOLERANCE = 0.1  # A head has converged once ``Heads.adapt`` would change it by less than this.
HEADROOM = 1.0  # On a log scale, how far a prediction may lie above the highest target seen.
# A count task whose prior covariance has a factor above this has jumped, as at a product's launch.
# A trend through the jump would keep rising, so its scores are capped at its highest so far.
JUMP_FACTOR = 25.0


class Member(NamedTuple):
    """``link(y) = offset + P beta + Z b``, where ``P`` and ``Z`` are products of a basis's columns.

    Batches are ``(B, n, ...)``: ``B`` tasks of ``n`` rows.
    """

    link_index: Tensor  # its length is the index in LINKS, so no value is read from the device
    # The target's centre and scale, and the scores' level and highest value. A member that is not
    # robust then has the two bounds beyond which a target is an error.
    units: Tensor
    curve: Tensor  # weights on the basis, whose result is appended as the column CURVE
    bounds: Tensor  # (2, columns + 1) to which the columns are clipped
    shared: Tensor  # (2, p) the pairs of columns whose products are P
    own: Tensor  # (2, q) the same for Z, in which the second of each pair is the constant
    beta: Tensor  # (p,) the mean of the shared weights
    beta_root: Tensor  # (p, p) a square root of their covariance
    root: Tensor  # this field and the next three make up the ``Prior``
    deviations: Tensor
    noise: Tensor
    shares: Tensor
    typical: Tensor  # (2,) a new task's factors on the noise and on the prior covariance

    @property
    def link(self) -> Link:
        """The member's link function."""
        return LINKS[self.link_index.shape[0]]

    @property
    def prior(self) -> Prior:
        """The prior of a task's head."""
        return Prior(self.root, self.deviations, self.noise, self.shares)

    def columns(self, base: Tensor, curve: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``P`` and ``Z``, with the member's own curve unless one is given."""
        if not (torch.compiler.is_exporting() or self.shared[1].any() or (self.own < 0).any()):
            singles = self.shared[0], self.own[0]  # With no products, only these need be read.
            p, z = (picked(base, at).clamp_(*self.bounds[:, at]) for at in singles)
            return p, z
        curve = base @ self.curve if curve is None else curve
        base = torch.cat([base, curve[..., None]], -1).clamp(*self.bounds)
        (left, right), own = self.shared % base.shape[-1], self.own[0] % base.shape[-1]
        return picked(base, left).mul_(picked(base, right)), picked(base, own)

    def on_columns(self, columns: Tensor) -> "Member":
        """Return the same member over a basis that has only these columns, in order."""
        shared, own = (
            torch.searchsorted(columns, pairs.contiguous()).where(pairs >= 0, pairs)
            for pairs in (self.shared, self.own)
        )
        bounds = torch.cat([self.bounds[:, columns], self.bounds[:, -1:]], 1)
        return self._replace(curve=self.curve[columns], bounds=bounds, shared=shared, own=own)

    def heads(self, base: Tensor, y: Tensor, exposure: Tensor, weights: Tensor) -> Heads:
        """Return the unsolved heads of some tasks."""
        centre, scale, level = self.units[:3]
        y = y if self.link.is_robust else without_errors(y, self.units[4:])
        offset = level + exposure.log()
        return Heads(self.link, *self.columns(base), (y - centre) / scale, offset, weights)

    def solve(
        self, heads: Heads, exposure: Tensor, steps: int = MAX_STEPS
    ) -> tuple[Posterior, Tensor]:
        """Solve heads under the fixed prior. Also return their rows' leave-one-out predictions."""
        prior, shared = self.prior, heads.p @ self.beta
        for steps_left in reversed(range(steps)):
            heads.expand(prior.noise)
            heads.condition(prior)
            heads.solve(shared)
            heads.review()
            moving = heads.y.new_empty(0, dtype=torch.long)
            if steps_left:
                factors = Evidence(*heads.evidence).factors(self.shares)
                moving = (heads.adapt(factors, TOLERANCE) > TOLERANCE).nonzero()[:, 0]
            if 3 * len(moving) < len(shared):
                break
        posterior = heads.posterior(heads.project(heads.summary(heads.p)) @ self.beta_root)
        solved = posterior, self.left_out(heads, exposure)
        if not len(moving):
            return solved
        # The few tasks that have not converged go on alone.
        unsettled = heads.select(moving)
        rest = self.solve(unsettled, exposure[moving], steps_left)
        heads.adopt(unsettled, moving)
        return tree_map(lambda whole, part: whole.index_copy(0, moving, part), solved, rest)

    def unsolved(self, n_tasks: int, n_rows: int) -> Posterior:
        """Return the prior, in the shapes of the posterior of ``n_tasks`` tasks of ``n_rows``."""
        q, zeros = self.own.shape[1], self.beta.new_zeros
        rank, ones = min(q, n_rows), zeros(n_tasks, 1) + 1
        axes, response = zeros(n_tasks, rank, q), zeros(n_tasks, rank, len(self.beta))
        return Posterior(zeros(n_tasks, 1, q), axes, ones, response, ones, ones, zeros(n_tasks, 1))

    def predict(
        self, p: Tensor, z: Tensor, exposure: Tensor, posterior: Posterior | None
    ) -> Tensor:
        """Return means and variances ``(B, n, 2)``. Without a posterior, the tasks are new."""
        if posterior is None:
            shared = p @ self.beta, (p @ self.beta_root).square().sum(-1)
            return self.for_new_task(torch.stack(shared), z, exposure)
        scores, variance = self.scores(p, z, posterior)
        if self.link is LINKS[LOG]:
            scores = scores.minimum(
                posterior.highest.where(posterior.size > JUMP_FACTOR, torch.inf)
            )
        return self.moments(scores, variance, posterior.noise, exposure, posterior.highest)

    def scores(self, p: Tensor, z: Tensor, posterior: Posterior) -> tuple[Tensor, Tensor]:
        """Return the posterior means and variances of ``P beta + Z b``."""
        z = self.prior.whitened(z) * posterior.size.sqrt()[..., None]
        along = z @ posterior.axes.mT
        squares = along.square().sum(-1)
        variance = torch.lerp(squares, z.square().sum(-1) - squares, posterior.is_dual).clamp_min(0)
        variance = variance + (p @ self.beta_root - along @ posterior.response).square().sum(-1)
        return p @ self.beta + (z * posterior.mean).sum(-1), variance

    def for_new_task(self, shared: Tensor, z: Tensor, exposure: Tensor) -> Tensor:
        """Predict ``(B, n, 2)`` for new tasks, from shared scores and variances ``(2, B, n)``."""
        noise, size = self.typical
        head_variance = size * self.prior.whitened(z).square().sum(-1)
        return self.moments(shared[0], shared[1] + head_variance, noise, exposure)

    def left_out(self, heads: Heads, exposure: Tensor) -> Tensor:
        """Return leave-one-out predictions ``(B, n, 2)`` of the rows of solved heads."""
        return self.moments(*heads.left_out(), heads.noise, exposure, heads.highest)

    def moments(
        self,
        scores: Tensor,
        variance: Tensor,
        noise: Tensor,
        exposure: Tensor,
        highest: Tensor | None = None,
    ) -> Tensor:
        """Turn scores into the target's means and variances. ``noise`` is a task's factor."""
        centre, scale, level, ceiling = self.units[:4]
        ceiling = (ceiling if highest is None else ceiling.maximum(highest)) + HEADROOM
        scores, offset = scores.minimum(ceiling), level + exposure.log()
        mean, variance = self.link.moments(scores + offset, variance, noise[..., None] * self.noise)
        mean = mean.minimum((ceiling + offset).exp())
        return torch.stack([centre + scale * mean, scale.square() * variance], -1)
