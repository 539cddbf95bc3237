"""PAC-Bayes prior learning: a centre, or a subspace, for the tasks' ridge regressions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.errors import require, require_count, require_positive
from torch_lifelong.learners.batch.centre import Centre, Rotated, fit_centre
from torch_lifelong.learners.batch.learner import BatchLearner
from torch_lifelong.learners.batch.quadratics import Quadratics, leading_directions, ridge_slopes
from torch_lifelong.numerics.basis import solve_batch
from torch_lifelong.numerics.moments import Moments


class _Shared(NamedTuple):
    prior: Tensor  # the centre (p,), or an orthonormal basis (d, k)
    penalty: Tensor  # ()


class PACBayes(BatchLearner[_Shared]):
    """Learns the prior of a ridge regression by minimising a bound on the risk of future tasks.

    Use it for that bound, which ``torch_lifelong.metrics.transfer_risk`` reports.

    Reference: Pentina and Lampert, "A PAC-Bayesian bound for lifelong learning" (2014).

    Args:
        prior: ``"centre"`` (PL-G) or ``"subspace"`` (PL-L).
        n_components: The dimension of the subspace.
        penalty: The ridge's; by default the likeliest on the training rows.
        standardize: Whether to work in the data's own units. The bound needs ``False``.
        setting: As in ``GOMTL``, and so are ``tolerance`` and ``max_rounds``.

    >>> from torch_lifelong import Task
    >>> learner = PACBayes()
    >>> for level in range(9):
    ...     _ = learner.learn(Task(str(level), [[0], [1], [2]], [level, level + 2, level + 4]))
    >>> learner.consolidate()
    >>> learner.predict(None, [[0], [1]]).diff().round().tolist()
    [2.0]
    """

    def __init__(
        self,
        prior: str = "centre",
        *,
        n_components: int = 2,
        penalty: float | None = None,
        standardize: bool = True,
        setting: str | None = None,
        tolerance: float = 1e-3,
        max_rounds: int = 200,
    ) -> None:
        super().__init__(_Shared, setting, tolerance, max_rounds)
        require(prior in ("centre", "center", "subspace"), "prior", prior, "centre or subspace")
        require_count("n_components", n_components)
        require(isinstance(standardize, bool), "standardize", standardize, "true or false")
        require_positive("penalty", penalty, optional=True)
        self.prior = "subspace" if prior == "subspace" else "centre"
        self.n_components, self.penalty, self.standardize = n_components, penalty, standardize

    def working_moments(self, moments: Moments) -> Moments:
        """Leave the data as it is, unless it is to be standardised."""
        if self.standardize:
            return moments
        zeros = torch.zeros_like(moments.mean)
        return Moments(moments.n_rows, mean=zeros, variance=zeros + 1)

    def start(self, tasks: Quadratics, slopes: Tensor) -> _Shared:
        """Start from the mean of the tasks' own weights, or their main axes."""
        if self.prior == "subspace":
            basis = torch.linalg.qr(leading_directions(slopes, self.n_components)).Q
            return _Shared(basis, slopes.new_ones(()))
        weights = tasks.with_intercept(slopes).mean(0)[:, 0]
        return _Shared(weights / (_scales(tasks) * _unit(tasks)), slopes.new_ones(()))

    def improve(self, shared: _Shared, tasks: Quadratics) -> tuple[_Shared, Tensor]:
        """Choose the penalty for the present prior, and then the prior for that penalty."""
        if self.prior == "subspace":
            shared = self._turn_subspace(shared.prior, tasks)
        else:
            rotated = _rotated(tasks)
            penalty = self._penalty(rotated, shared.prior, tasks.regression)
            shared = _Shared(fit_centre(rotated, penalty).mean, penalty)
        return shared, self.weights(shared, tasks)

    def weights(self, shared: _Shared, tasks: Quadratics) -> Tensor:
        """Solve each task's ridge about the centre, or within the subspace."""
        if self.prior == "subspace":
            codes = ridge_slopes(tasks.factor @ shared.prior, tasks.target, shared.penalty)
            return tasks.with_intercept(shared.prior @ codes)
        scales = _scales(tasks)
        design, centre = tasks.design * scales, shared.prior[:, None] * _unit(tasks)
        offsets = ridge_slopes(design, tasks.response - design @ centre, shared.penalty)
        return scales[:, None] * (centre + offsets)

    def components(self) -> dict[str, Tensor]:
        """Return the average task's slopes, or the subspace's axes."""
        if not self.shared:
            return {}
        if self.prior == "centre":
            slopes = self.progress.value.average[1:, 0]
            std = 1 if self.standardize else self.frame.value.variance[:-1].sqrt()
            return {"mean": slopes * std}
        return {f"axis {rank}": axis for rank, axis in enumerate(self.shared.value.prior.T, 1)}

    def bound_parts(self) -> Centre:
        """Return the bound at the fitted centre, for regression tasks."""
        tasks = Quadratics.of(list(self.tasks.values()), self.fitted_frame.value)
        return fit_centre(_rotated(tasks), self.shared.value.penalty)

    def _penalty(self, tasks: Rotated, centre: Tensor, regression: bool) -> Tensor:
        if self.penalty is not None:
            return centre.new_tensor(self.penalty)
        return tasks.likeliest_penalty(centre, tasks.n_rows.sum() if regression else None)

    def _turn_subspace(self, basis: Tensor, tasks: Quadratics) -> _Shared:
        """Penalise ``|basis code|``, which is ``|code|`` again once the basis is orthonormal."""
        seen = tasks.factor @ basis
        rotated = Rotated.of(seen, tasks.target / _unit(tasks), tasks.n_rows - 1)
        penalty = self._penalty(rotated, basis.new_zeros(basis.shape[1]), tasks.regression)
        row_weights = tasks.n_rows.rsqrt()[:, None]
        codes = ridge_slopes(seen, tasks.target, penalty)[..., 0] * row_weights / _unit(tasks)
        pull = penalty * codes.T @ codes
        pull.diagonal().add_(1e-12 * (1 + pull.trace()))
        target = tasks.target * row_weights[..., None] / _unit(tasks)
        moved = solve_batch(tasks.factor, target, codes, pull, start=basis)
        return _Shared(torch.linalg.qr(moved).Q, penalty)


def _scales(tasks: Quadratics) -> Tensor:
    """Return ``(p,)``, which gives the slopes together as much room as the intercept."""
    n_features = tasks.factor.shape[-1]
    return pad(tasks.n_rows.new_full((n_features,), max(n_features, 1) ** -0.5), (1, 0), value=1.0)


def _unit(tasks: Quadratics) -> Tensor | float:
    return tasks.variance.sqrt() if tasks.regression else 1.0


def _rotated(tasks: Quadratics) -> Rotated:
    return Rotated.of(tasks.design * _scales(tasks), tasks.response / _unit(tasks), tasks.n_rows)
