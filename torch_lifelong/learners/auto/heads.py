"""The heads of a batch of tasks, under ``score = offset + P beta + Z b`` and a prior on ``b``."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.links import Link
from torch_lifelong.numerics.linalg import cholesky, whiten

# A row that is more standard deviations than this from its left-out prediction loses weight.
OUTLIER = 5.0


class Prior(NamedTuple):
    """What is believed of any task: ``b ~ N(0, size root root^T)``, and its noise."""

    root: Tensor  # (c, c) of the first columns of Z, which are correlated
    deviations: Tensor  # (q - c,) of the others
    noise: Tensor  # (2,) the factors of the link's two parts
    shares: Tensor  # (2, components) of the priors on a task's noise and size

    def whitened(self, z: Tensor) -> Tensor:
        """Return the columns whose weights are standard normal."""
        c = self.root.shape[0]
        return torch.cat([z[..., :c] @ self.root, z[..., c:] * self.deviations], -1)


class Posterior(NamedTuple):
    """Of the whitened weights of ``B`` tasks."""

    mean: Tensor  # (B, 1, q)
    axes: Tensor  # (B, r, q), where r is the lesser of q and the number of rows
    is_dual: Tensor  # (B, 1) if beta were known, the covariance is I - A^T A if 1, and else A^T A
    response: Tensor  # (B, r, p) how the mean falls along the axes as the whitened beta rises
    noise: Tensor  # (B, 1) factors
    size: Tensor
    highest: Tensor  # (B, 1) of the scores that its rows ask for


class Heads:
    """Alternates between the tasks' posteriors, and their noise, sizes, outliers and expansion.

    Rows are scaled by their noise, so that their covariance is ``V = I + Z Z^T``.

    Args:
        link: The scale of the scores.
        p: The shared columns ``(B, n, p)``.
        z: The tasks' own ``(B, n, q)``.
        y: Targets ``(B, n)``.
        offset: Known parts of the scores.
        weights: Of the rows, and 0 for padding.
    """

    def __init__(
        self, link: Link, p: Tensor, z: Tensor, y: Tensor, offset: Tensor, weights: Tensor
    ) -> None:
        self.link, self.p, self.z, self.y, self.offset = link, p, z, y, offset
        self.weights, self.trust = weights * link.admits(y), torch.ones_like(y)
        self.factors = y.new_ones(2, len(y), 1)  # of each task's noise, and of its size
        self.scores, self.variance = link.start(y), torch.zeros_like(y)
        self.highest = (self.scores - offset).where(self.weights > 0, -torch.inf).amax(1, True)
        if link.is_linear:  # a first guess, in scores whose spread is about 1
            self.trust = self._trust((self.scores - self._median(self.scores)).abs(), 2.0)

    @property
    def noise(self) -> Tensor:
        """Each task's factor ``(B, 1)`` on the noise of a row that has its mean weight."""
        counts = (self.weights > 0).sum(1, keepdim=True)
        return self.factors[0] * (counts / self.weights.sum(1, keepdim=True)).where(counts > 0, 1.0)

    def condition(self, prior: Prior) -> None:
        """Expand the likelihood at the present scores, and factor each task's covariance."""
        response, parts = self.link.expand(self.scores, self.variance, self.y)
        self.response, self.parts = response - self.offset, parts * prior.noise
        noise = self.parts.sum(-1) * self.factors[0]
        self.scale = (self.weights * self.trust / noise).sqrt()
        z = self.scaled = prior.whitened(self.z).mul_(
            (self.scale * self.factors[1].sqrt())[..., None]
        )
        self.is_dual = z.shape[1] <= z.shape[2]
        factor = self.factor = cholesky(z @ z.mT if self.is_dual else z.mT @ z)
        if self.is_dual:
            self.half = whiten(factor, torch.eye(z.shape[1], dtype=z.dtype, device=z.device))
            self.diagonal = self.half.square().sum(1)
        else:
            self.half = whiten(factor, z.mT)
            self.diagonal = (1 - self.half.square().sum(1)).clamp_min(1e-12)

    def precise(self, values: Tensor) -> Tensor:
        """Return ``V^-1 values`` for ``(B, n, k)``."""
        product = self.half.mT @ (self.half @ values)
        return product if self.is_dual else values - product

    def gain(self, values: Tensor) -> Tensor:
        """Return ``Z^T V^-1 values``, without the cancellation of ``precise`` at low noise."""
        if self.is_dual:
            return self.scaled.mT @ self.precise(values)
        return torch.linalg.solve_triangular(self.factor.mT, self.half @ values, upper=True)

    def solve(self, shared: Tensor, reach: Tensor | None = None) -> None:
        """Fit what the shared scores ``(B, n)`` leave. ``reach`` is ``V^-1 P cov(beta)^(1/2)``."""
        rest = (self.response - shared) * self.scale
        self.mean = self.gain(rest[..., None])[..., 0]
        own = (self.scaled * self.mean[:, None]).sum(-1)
        self.residuals = rest - own
        self.left = self.diagonal  # the share of its noise that a row's residual keeps
        if reach is not None:
            self.left = (self.diagonal - reach.square().sum(-1)).clamp_min(1e-12)
        self.fitted = (self.offset + shared + own / self.scale).where(self.scale > 0, self.scores)
        # Of a task's noise and of its size: sums of squares, and their degrees of freedom.
        telling = self.link.telling(self.scores, self.y) * (self.weights > 0)
        self.by_row = torch.stack([self.residuals.square(), self.left]) * telling
        squares = torch.stack([self.by_row[0].sum(1), self.mean.square().sum(1)])
        self.squares = squares * self.factors[..., 0]
        self.dof = torch.stack([self.by_row[1].sum(1), (1 - self.diagonal).sum(1)])
        if not self.link.has_noise:
            self.squares[0], self.dof[0] = 0, 0

    def adapt(self, factors: Tensor, tolerance: float = 0.0) -> bool:
        """Take these factors, and the next step in the outliers and the expansion.

        With a ``tolerance``, only the tasks that would move by more do so. Return whether any did.
        """
        trust, scores, variance = self.trust, self.scores, self.variance
        if self.link.has_noise:
            # One wild target raises its task's noise, which must not then excuse it.
            least = (3 * self.factors[0].rsqrt()).clamp_max(1)
            trust = self._trust(self.residuals.abs() * (self.left * trust).rsqrt(), least)
        if not self.link.is_linear:
            scores = scores + (self.fitted - scores).clamp(-2, 2)
            variance = (variance + self._variance(1 - self.left)) / 2
        old, new = (
            (self.factors, self.trust, self.scores, self.variance),
            (factors, trust, scores, variance),
        )
        if tolerance:
            moves = (trust / self.trust).log().abs() + 5 * (scores - self.scores).abs()
            moves = (moves * (self.weights > 0)).amax(1, True) + (
                factors / self.factors
            ).log().abs().amax(0)
            if not (going := moves > tolerance).any():
                return False
            new = tuple(a.where(going, b) for a, b in zip(new, old, strict=True))  # type: ignore[assignment]
        self.factors, self.trust, self.scores, self.variance = new
        return True

    def _median(self, values: Tensor) -> Tensor:
        return values.where(self.weights > 0, torch.nan).nanquantile(0.5, 1, True).nan_to_num()

    def _trust(self, errors: Tensor, least: Tensor | float) -> Tensor:
        """Return weights that hold rows to ``OUTLIER`` typical errors, and fade out the wildest."""
        if not (errors > OUTLIER * least).any():
            return torch.ones_like(errors)
        ratios = OUTLIER * (self._median(errors) / 0.6745).clamp_min(least) / errors
        return (ratios.clamp(1e-30, 1) * (4 * ratios).clamp(1e-30, 1)).square()

    def left_out(self) -> tuple[Tensor, Tensor]:
        """Return each row's score and its variance from the other rows, under the same factors."""
        error = self.residuals / (self.left * self.scale).clamp_min(1e-300)
        return self.response - error, self._variance(1 / self.left - 1)

    def posterior(self, root: Tensor) -> Posterior:
        """Return what predictions need, given a root of the covariance of ``beta``."""
        z, p = self.scaled, self.p * self.scale[..., None]
        if self.is_dual:
            axes = self.half @ z
        else:  # Z^T V^-1 = L^-T half, and the posterior's covariance is L^-T L^-1
            eye = torch.eye(z.shape[2], dtype=z.dtype, device=z.device)
            axes = whiten(self.factor, eye)
        is_dual = torch.full_like(self.noise, self.is_dual)
        return Posterior(
            self.mean[:, None],
            axes,
            is_dual,
            self.half @ p @ root,
            self.noise,
            self.factors[1],
            self.highest,
        )

    def _variance(self, share: Tensor) -> Tensor:
        return share.clamp_min(0) / self.scale.square().where(self.scale > 0, 1.0)
