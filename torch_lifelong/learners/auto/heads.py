"""Solving the heads ``b`` of a batch of tasks, in the model ``score = offset + P beta + Z b``."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm as norm

from torch_lifelong.learners.auto.links import Link
from torch_lifelong.numerics.batches import picked
from torch_lifelong.numerics.linalg import identity_like, inverse_factor

TELLING_SCALE = 0.4  # A row whose noise has a smaller inverse deviation tells little of its score.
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
        if not self.deviations.shape[0]:
            return z @ self.root
        return torch.cat([z[..., :c] @ self.root, z[..., c:] * self.deviations], -1)

    def unwhitened(self, weights: Tensor) -> Tensor:
        """Turn weights ``(..., q)`` of the whitened columns into weights of the given ones."""
        return self._replace(root=self.root.T).whitened(weights)


class Summary(NamedTuple):
    """Some values of the rows of ``B`` tasks, divided by the rows' deviations of noise."""

    scaled: Tensor  # (B, n, k)
    reduced: Tensor  # the same in the dual form, and otherwise their products (B, k, q) with Z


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
    """The working state of a batch of heads.

    Call ``expand``, ``condition``, ``solve``, ``review`` and ``adapt`` in turn. For tasks with many
    rows, ``condition`` reads none of them, so it is cheap to repeat under another prior.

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
        self.is_real = self.weights > 0
        self.scores, self.variance = link.start(y), torch.zeros_like(y)
        self.highest = (self.scores - offset).where(self.is_real, -torch.inf).amax(1, True)
        self.starts_at_mean = not (link.is_linear or (link.is_robust and link.has_noise))
        if self.starts_at_mean:
            self.scores = offset.expand_as(y)  # The mean is a better start than a single target.
        self.factors = y.new_ones(2, len(y), 1)  # on each task's noise, and on its prior covariance
        self.robust_weights = torch.ones_like(y)  # below 1 for outliers
        self.pace, self.last_step = self.factors[0], self.variance
        if link.is_linear and link.is_robust:  # a first guess, as scores have a spread of about 1
            low, high = self.scores.aminmax()
            if high - low > 2 * OUTLIER_STD:
                distances = (self.scores - self._median(self.scores)).abs()
                self.robust_weights = self._robust_weights(distances, 2.0)

    @property
    def noise(self) -> Tensor:
        """Each task's factor ``(B, 1)`` on the noise variance of a row of its mean weight."""
        counts = self.is_real.sum(1, keepdim=True)
        return self.factors[0] * (counts / self.weights.sum(1, keepdim=True)).where(counts > 0, 1.0)

    def resume(self, earlier: "Heads", tasks: Tensor | slice = slice(None)) -> None:
        """Go on from what ``adapt`` has found for the same rows, or for those of some tasks."""
        self.factors, self.robust_weights = earlier.factors[:, tasks], earlier.robust_weights[tasks]
        self.scores, self.variance = earlier.scores[tasks], earlier.variance[tasks]

    def adopt(self, some: "Heads", tasks: Tensor) -> None:
        """Take over what ``adapt`` has found for the tasks at these positions."""
        self.factors = self.factors.index_copy(1, tasks, some.factors)
        self.robust_weights = self.robust_weights.index_copy(0, tasks, some.robust_weights)
        self.scores = self.scores.index_copy(0, tasks, some.scores)
        self.variance = self.variance.index_copy(0, tasks, some.variance)

    def select(self, tasks: Tensor) -> "Heads":
        """Return the unsolved heads of the tasks at these positions."""
        inputs = self.p, self.z, self.y, self.offset, self.weights
        selected = Heads(self.link, *(values[tasks] for values in inputs))
        selected.resume(self, tasks)
        selected.pace, selected.last_step = self.pace[tasks], self.last_step[tasks]
        return selected

    def expand(self, noise: Tensor) -> None:
        """Expand the likelihood at the present scores, and weigh the rows by their noise."""
        response, self.parts = self.link.expand(self.scores, self.variance, self.y)
        self.response, self._noise = response - self.offset, noise
        variance = self.parts @ noise * self.factors[0]
        self._scale = (self.weights * self.robust_weights / variance).sqrt()
        self._rows = self.z * self._scale[..., None]
        self.is_dual = self.z.shape[1] <= self.z.shape[2]
        if not self.is_dual:
            self._products = self._rows.mT @ self._rows

    def keep_columns(self, columns: Tensor) -> None:
        """Drop all other columns of ``Z``."""
        self.z, self._rows = picked(self.z, columns), picked(self._rows, columns)
        if not self.is_dual:
            self._products = self._products[:, columns[:, None], columns]

    def condition(self, prior: Prior) -> None:
        """Factor each task's covariance. Since ``expand``, the noise may have changed in scale."""
        self._rescale = (self._noise[0] / prior.noise[0]).sqrt()
        self._prior, self._gain = prior, self.factors[1, ..., None].sqrt() * self._rescale
        if self.is_dual:
            z = prior.whitened(self._rows).mul_(self._gain)
            self._inverse = inverse_factor(z @ z.mT)
            self.axes = self._inverse @ z
        else:
            products = prior.whitened(prior.whitened(self._products).mT)
            self.axes = inverse_factor(products.mul_(self._gain.square()))

    @property
    def scale(self) -> Tensor:
        """The inverse of each row's standard deviation of noise, which is 0 for padding."""
        return self._scale * self._rescale

    def summary(self, values: Tensor) -> Summary:
        """Reduce values ``(B, n, k)`` to what ``project`` needs under any prior."""
        scaled = values * self._scale[..., None]
        return Summary(scaled, scaled if self.is_dual else scaled.mT @ self._rows)

    def project(self, summary: Summary) -> Tensor:
        """Return ``h`` ``(B, r, k)`` for values ``v``. The heads' fit to them is ``axes^T h``.

        In the dual form ``v^T V^-1 v`` is ``h^T h``, and otherwise it is ``v^T v - h^T h``.
        """
        if self.is_dual:
            return (self._inverse * self._rescale) @ summary.reduced
        return (self.axes * (self._gain * self._rescale)) @ self._prior.whitened(summary.reduced).mT

    def gram(self, summary: Summary, projected: Tensor, tasks: slice = slice(None)) -> Tensor:
        """Return the sum of ``v^T V^-1 v`` over the tasks."""
        explained = outer_sum(projected[tasks])
        if self.is_dual:
            return explained
        return outer_sum(summary.scaled[tasks]) * self._rescale.square() - explained

    def explained(self) -> Tensor:
        """Return the sum over tasks of the whitened prior covariance less the posterior one."""
        outer = outer_sum(self.axes)
        return outer if self.is_dual else identity_like(outer) * len(self.axes) - outer

    def dof(self) -> Tensor:
        """Return ``(B, q)``: the effective degrees of freedom of each weight."""
        squares = self.axes.square().sum(1)
        return squares if self.is_dual else (1 - squares).clamp_min(0)

    def solve(self, shared: Tensor, projected: Tensor | None = None) -> None:
        """Fit the residuals of the shared scores ``(B, n)``, whose ``project`` may be given."""
        if projected is None:
            projected = self.project(self.summary((self.response - shared)[..., None]))
        self.shared, self.mean = shared, projected.mT @ self.axes

    def review(self, coupling: tuple[Tensor, Tensor] | None = None) -> None:
        """Find the solved rows' residuals and leverages, for ``adapt`` and ``left_out``.

        Args:
            coupling: To allow for the uncertainty of ``beta``, a root of its covariance, and the
                ``project`` of ``P root``.
        """
        shared, rest, scale = self.shared, self.response - self.shared, self.scale
        deviations = self.factors[1, ..., None].sqrt()
        fit = (self._prior.unwhitened(self.mean * deviations) @ self.z.mT)[:, 0]
        self.residuals = (rest - fit) * scale
        self.fitted = (self.offset + shared + fit).where(self.is_real, self.scores)
        # One less the leverage, which is the share of the noise that is left in a residual.
        if self.is_dual:
            self.row_dof = self._inverse.square().sum(1)
        else:
            along = self._prior.unwhitened(self.axes * self._gain) @ self._rows.mT
            self.row_dof = 1 - along.square().sum(1)
        head_dof = (1 - self.row_dof).sum(1)
        if coupling is not None:
            root, response = coupling
            if self.is_dual:
                leverage = (response @ response.mT @ self._inverse * self._inverse).sum(1)
            else:
                rows = (self.p.flatten(0, 1) @ root).view_as(self.p).mul_(scale[..., None])
                leverage = norm(rows.baddbmm_(along.mT, response, alpha=-1), dim=-1).square()
            self.row_dof, self.shared_dof = self.row_dof - leverage, leverage.sum()
        self.row_dof = self.row_dof.clamp_min(1e-12)
        # The sums of squares and degrees of freedom from which a task's two factors are estimated.
        information = self.link.noise_information(self.scores, self.y) * self.is_real
        self.by_row = torch.stack([self.residuals.square(), self.row_dof]) * information
        squares, dof = self.by_row.sum(-1)
        counted = self.y.new_tensor([[self.link.has_noise], [1]]) * self.link.is_robust
        squares = torch.stack([squares, self.mean.square().sum((1, 2))]) * self.factors[..., 0]
        if self.link.has_noise and not self.link.is_linear:  # Only zeros say nothing of a noise.
            counted = torch.stack([self.y.any(1), torch.ones_like(self.is_real[:, 0])]) * counted
        self.evidence = squares * counted, torch.stack([dof, head_dof]) * counted

    def adapt(self, factors: Tensor, tolerance: float = 0.0) -> Tensor:
        """Adopt the tasks' new factors, and update the robust weights and the point of expansion.

        Return how much each task ``(B,)`` changes. Those within ``tolerance`` stay as they are.
        """
        robust_weights, scores, variance = self.robust_weights, self.scores, self.variance
        change = (factors / self.factors).log().abs().amax(0)
        if self.link.has_noise and self.link.is_robust:
            # An extreme target raises its task's noise, which must not then hide it as an outlier.
            least = (3 * self.factors[0].rsqrt()).clamp_max(1)
            errors = self.residuals.abs() * (self.row_dof * robust_weights).rsqrt()
            robust_weights = self._robust_weights(errors, least)
            ratios = (robust_weights / self.robust_weights).where(self.is_real, 1.0)
            change += torch.maximum(ratios.amax(1, True), 1 / ratios.amin(1, True)).log()
        if not self.link.is_linear:
            step = (self.fitted - scores).clamp(-2, 2)
            # Steps overshoot where a target is far above its mean. A task that turns back slows.
            turns = (step * self.last_step).sum(1, True) < -0.5 * self.last_step.square().sum(
                1, True
            )
            self.pace, self.last_step = self.pace.where(~turns, self.pace / 2), step
            scores = scores.addcmul(step, self.pace)
            variance = (variance + self._variance(1 - self.row_dof)) / 2
            # A score's variance moves the mean too, so it must also have settled for a prediction.
            if tolerance:
                change += 5 * (variance - self.variance).where(self.is_real, 0.0).abs().amax(
                    1, True
                )
            # For a fit of what is shared, rows that are all but certain need not have settled.
            moves = step if tolerance else step * (self.scale / TELLING_SCALE).clamp_max(1)
            change += 5 * moves.abs().amax(1, True)
        new = [factors, robust_weights, scores, variance]
        if tolerance:
            old = [self.factors, self.robust_weights, self.scores, self.variance]
            new = [a.where(change > tolerance, b) for a, b in zip(new, old, strict=True)]
        self.factors, self.robust_weights, self.scores, self.variance = new
        return change[:, 0]

    def left_out(self) -> tuple[Tensor, Tensor]:
        """Return each row's leave-one-out score and its variance, with the factors held fixed."""
        error = self.residuals / (self.row_dof * self.scale).clamp_min(1e-300)
        return self.response - error, self._variance(1 / self.row_dof - 1)

    def posterior(self, response: Tensor) -> Posterior:
        """Return what predictions need, given the ``project`` of ``P root``."""
        noise = self.noise
        is_dual = torch.full_like(noise, self.is_dual)
        return Posterior(
            self.mean, self.axes, is_dual, response, noise, self.factors[1], self.highest
        )

    def _median(self, values: Tensor) -> Tensor:
        ordered = values.where(self.is_real, torch.inf).sort(1).values
        counts = self.is_real.sum(1, keepdim=True)
        middle = torch.cat([(counts - 1).clamp_min(0), counts], 1) // 2
        return ordered.gather(1, middle).mean(1, True).nan_to_num(posinf=0)

    def _robust_weights(self, errors: Tensor, least: Tensor | float) -> Tensor:
        """Return weights that cap errors at ``OUTLIER_STD`` deviations, and fade out huge ones."""
        if not (errors > OUTLIER_STD * least).any():
            return torch.ones_like(errors)
        ratios = OUTLIER_STD * (self._median(errors) / 0.6745).clamp_min(least) / errors
        return (ratios.clamp(1e-30, 1) * (4 * ratios).clamp(1e-30, 1)).square()

    def _variance(self, share: Tensor) -> Tensor:
        return share.clamp_min(0) / self.scale.square().where(self.is_real, 1.0)


def outer_sum(values: Tensor) -> Tensor:
    """Sum the outer products of all rows of ``(B, n, k)``."""
    rows = values.flatten(0, 1)
    return rows.T @ rows
