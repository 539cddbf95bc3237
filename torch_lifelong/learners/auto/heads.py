"""Solving the heads ``b`` of a batch of tasks, in the model ``score = offset + P beta + Z b``."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.links import Link
from torch_lifelong.numerics.linalg import cholesky, whiten

OUTLIER_STD = 5.0  # A row loses weight if its leave-one-out error exceeds this many deviations.


class Prior(NamedTuple):
    """The prior of a task's head, ``b ~ N(0, size root root^T)``, and of its noise."""

    root: Tensor  # (c, c) for the first columns of Z, whose weights are correlated
    deviations: Tensor  # (q - c,) the standard deviations of the other weights
    noise: Tensor  # (2,) the factors on the two parts of the link's variance
    shares: Tensor  # (2, components) the mixture weights of the priors on a task's noise and size

    def whitened(self, z: Tensor) -> Tensor:
        """Transform the columns ``z`` so that their weights have a standard normal prior."""
        c = self.root.shape[0]
        return torch.cat([z[..., :c] @ self.root, z[..., c:] * self.deviations], -1)


class Posterior(NamedTuple):
    """The posterior of the whitened head weights of ``B`` tasks."""

    mean: Tensor  # (B, 1, q)
    axes: Tensor  # (B, r, q) the matrix A, where r is the lesser of q and the number of rows
    is_dual: Tensor  # (B, 1) given beta, the covariance is I - A^T A if this is 1, else A^T A
    response: Tensor  # (B, r, p) how the mean falls along the axes as the whitened beta rises
    noise: Tensor  # (B, 1) the task's factor on the noise variance
    size: Tensor  # (B, 1) the task's factor on the prior covariance
    highest: Tensor  # (B, 1) the highest of the task's targets, as a score


class Heads:
    """The working state of a batch of heads. Call ``condition``, ``solve`` and ``adapt`` in turn.

    Rows are divided by their noise's deviation, so that their covariance is ``V = I + Z Z^T``.
    Tasks with no more rows than columns factor ``V`` (the dual form), and others ``I + Z^T Z``.

    Args:
        link: The scale of the scores.
        p: The shared columns ``(B, n, p)``.
        z: The columns ``(B, n, q)`` of the tasks' heads.
        y: The targets ``(B, n)``.
        offset: The known part of each score.
        weights: The rows' weights, which are 0 for padding.
    """

    def __init__(
        self, link: Link, p: Tensor, z: Tensor, y: Tensor, offset: Tensor, weights: Tensor
    ) -> None:
        self.link, self.p, self.z, self.y, self.offset = link, p, z, y, offset
        self.weights = weights * link.admits(y)
        self.robust_weights = torch.ones_like(y)  # below 1 for outliers
        self.factors = y.new_ones(2, len(y), 1)  # on each task's noise, and on its prior covariance
        self.scores, self.variance = link.start(y), torch.zeros_like(y)
        self.highest = (self.scores - offset).where(self.weights > 0, -torch.inf).amax(1, True)
        if not (link.is_robust or link.is_linear):  # The mean is a better start than a zero.
            self.scores = offset.expand_as(y)
        if (
            link.is_linear and link.is_robust
        ):  # a first guess, given that the scores have a spread of about 1
            distances = (self.scores - self._median(self.scores)).abs()
            self.robust_weights = self._robust_weights(distances, 2.0)

    @property
    def noise(self) -> Tensor:
        """Each task's factor ``(B, 1)`` on the noise variance of a row of its mean weight."""
        counts = (self.weights > 0).sum(1, keepdim=True)
        return self.factors[0] * (counts / self.weights.sum(1, keepdim=True)).where(counts > 0, 1.0)

    def condition(self, prior: Prior) -> None:
        """Expand the likelihood at the present scores, and factor each task's covariance."""
        response, parts = self.link.expand(self.scores, self.variance, self.y)
        self.response, self.parts = response - self.offset, parts * prior.noise
        noise = self.parts.sum(-1) * self.factors[0]
        self.scale = (self.weights * self.robust_weights / noise).sqrt()
        row_factors = self.scale * self.factors[1].sqrt()
        z = self.scaled = prior.whitened(self.z).mul_(row_factors[..., None])
        self.is_dual = z.shape[1] <= z.shape[2]
        factor = self.factor = cholesky(z @ z.mT if self.is_dual else z.mT @ z)
        # V^-1 is half^T half in the dual form, and else I - half^T half. Also keep its diagonal.
        if self.is_dual:
            self.half = whiten(factor, torch.eye(z.shape[1], dtype=z.dtype, device=z.device))
            self.diagonal = self.half.square().sum(1)
        else:
            self.half = whiten(factor, z.mT)
            self.diagonal = (1 - self.half.square().sum(1)).clamp_min(1e-12)

    def solve_covariance(self, values: Tensor) -> Tensor:
        """Return ``V^-1 values`` for ``(B, n, k)``."""
        product = self.half.mT @ (self.half @ values)
        return product if self.is_dual else values - product

    def gain(self, values: Tensor) -> Tensor:
        """Return ``Z^T V^-1 values``, which ``solve_covariance`` would round badly at low noise."""
        if self.is_dual:
            return self.scaled.mT @ self.solve_covariance(values)
        return torch.linalg.solve_triangular(self.factor.mT, self.half @ values, upper=True)

    def solve(self, shared: Tensor, coupling: Tensor | None = None) -> None:
        """Fit the residuals of the shared scores ``(B, n)``. See ``Fit`` for ``coupling``."""
        rest = (self.response - shared) * self.scale
        self.mean = self.gain(rest[..., None])[..., 0]
        fit = (self.scaled * self.mean[:, None]).sum(-1)
        self.residuals = rest - fit
        self.row_dof = self.diagonal  # one less the leverage: the share of noise left in a residual
        if coupling is not None:
            self.row_dof = (self.diagonal - coupling.square().sum(-1)).clamp_min(1e-12)
        self.fitted = (self.offset + shared + fit / self.scale).where(self.scale > 0, self.scores)
        # The sums of squares and degrees of freedom from which a task's two factors are estimated.
        information = self.link.noise_information(self.scores, self.y) * (self.weights > 0)
        self.by_row = torch.stack([self.residuals.square(), self.row_dof]) * information
        squares = torch.stack([self.by_row[0].sum(1), self.mean.square().sum(1)])
        self.squares = squares * self.factors[..., 0]
        self.dof = torch.stack([self.by_row[1].sum(1), (1 - self.diagonal).sum(1)])
        if not self.link.has_noise:
            self.squares[0], self.dof[0] = 0, 0
        if not self.link.is_robust:  # Its own factors would let one large target carry a task away.
            self.squares[:], self.dof[:] = 0, 0

    def adapt(self, factors: Tensor, tolerance: float = 0.0) -> bool:
        """Adopt the tasks' new factors, and update the robust weights and the point of expansion.

        With a ``tolerance``, only tasks that would change by more do so. Return whether any did.
        """
        robust_weights, scores, variance = self.robust_weights, self.scores, self.variance
        if self.link.has_noise and self.link.is_robust:
            # An extreme target raises its task's noise, which must not then hide it as an outlier.
            least = (3 * self.factors[0].rsqrt()).clamp_max(1)
            errors = self.residuals.abs() * (self.row_dof * robust_weights).rsqrt()
            robust_weights = self._robust_weights(errors, least)
        if not self.link.is_linear:
            scores = scores + (self.fitted - scores).clamp(-2, 2)
            variance = (variance + self._variance(1 - self.row_dof)) / 2
        new = [factors, robust_weights, scores, variance]
        if tolerance:
            row_change = (robust_weights / self.robust_weights).log().abs()
            row_change = (row_change + 5 * (scores - self.scores).abs()) * (self.weights > 0)
            change = row_change.amax(1, True) + (factors / self.factors).log().abs().amax(0)
            if not (is_moving := change > tolerance).any():
                return False
            old = [self.factors, self.robust_weights, self.scores, self.variance]
            new = [after.where(is_moving, before) for after, before in zip(new, old, strict=True)]
        self.factors, self.robust_weights, self.scores, self.variance = new
        return True

    def _median(self, values: Tensor) -> Tensor:
        return values.where(self.weights > 0, torch.nan).nanquantile(0.5, 1, True).nan_to_num()

    def _robust_weights(self, errors: Tensor, least: Tensor | float) -> Tensor:
        """Return weights that cap errors at ``OUTLIER_STD`` deviations, and fade out huge ones."""
        if not (errors > OUTLIER_STD * least).any():
            return torch.ones_like(errors)
        ratios = OUTLIER_STD * (self._median(errors) / 0.6745).clamp_min(least) / errors
        return (ratios.clamp(1e-30, 1) * (4 * ratios).clamp(1e-30, 1)).square()

    def left_out(self) -> tuple[Tensor, Tensor]:
        """Return each row's leave-one-out score and its variance, with the factors held fixed."""
        error = self.residuals / (self.row_dof * self.scale).clamp_min(1e-300)
        return self.response - error, self._variance(1 / self.row_dof - 1)

    def posterior(self, root: Tensor) -> Posterior:
        """Return what predictions need, given a root of the covariance of ``beta``."""
        z, p = self.scaled, self.p * self.scale[..., None]
        if self.is_dual:
            axes = self.half @ z
        else:  # Z^T V^-1 = L^-T half, and the posterior's covariance is L^-T L^-1
            eye = torch.eye(z.shape[2], dtype=z.dtype, device=z.device)
            axes = whiten(self.factor, eye)
        is_dual = torch.full_like(self.noise, self.is_dual)
        mean, response = self.mean[:, None], self.half @ p @ root
        return Posterior(mean, axes, is_dual, response, self.noise, self.factors[1], self.highest)

    def _variance(self, share: Tensor) -> Tensor:
        return share.clamp_min(0) / self.scale.square().where(self.scale > 0, 1.0)
