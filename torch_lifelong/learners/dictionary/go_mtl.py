"""GO-MTL: ELLA's objective, minimised over all tasks at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.errors import require_count
from torch_lifelong.learners.batch.learner import BatchLearner
from torch_lifelong.learners.batch.quadratics import Quadratics, leading_directions
from torch_lifelong.learners.dictionary.coding import Penalties, Units
from torch_lifelong.numerics.basis import solve_batch


class _Shared(NamedTuple):
    basis: Tensor  # (d, 1 + k); column 0 is the shared mean
    residuals: Tensor  # (2,) the squared residuals, and their degrees of freedom
    usage: Tensor  # (1 + k,) the codes' root mean squares


class GOMTL(BatchLearner[_Shared]):
    """Slopes are a shared mean plus a sparse mix of components, as in ``ELLA``.

    Use it when all tasks are at hand, or to see what ELLA loses by coding each task once.

    Reference: Kumar and Daume, "Learning task grouping and overlap in multi-task learning" (2012).

    Args:
        n_components: The number of components. ``ELLA`` describes the other shared arguments.
        setting: ``"batch_within_batch"`` (the default) fits once, in ``consolidate``;
            ``"batch_within_online"`` refits after every task.
        tolerance: Stop when a round moves a task's fit by this many noise variances.
        max_rounds: Stop after this many rounds in any case.

    >>> from torch_lifelong import Task
    >>> learner = GOMTL(n_components=1)
    >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 1.0], [1.0, 3.0]])
    >>> for size in (1, 3, 2, 5, 4, 6):
    ...     _ = learner.learn(Task(f"size {size}", x, size * (x[:, 0] - x[:, 1])))
    >>> learner.consolidate()
    >>> learner.predict("size 4", [[1, 0]]).round().tolist()
    [4.0]
    """

    def __init__(
        self,
        n_components: int = 5,
        *,
        sparsity: float = 2.0,
        ridge: float = 0.1,
        basis_penalty: float = 0.2,
        shared_mean: bool = True,
        setting: str | None = None,
        tolerance: float = 1e-3,
        max_rounds: int = 200,
    ) -> None:
        super().__init__(_Shared, setting, tolerance, max_rounds)
        require_count("n_components", n_components)
        self.n_components, self.shared_mean = n_components, shared_mean
        self.sparsity, self.ridge, self.basis_penalty = sparsity, ridge, basis_penalty
        self._penalties = Penalties(sparsity, ridge, basis_penalty, shared_mean)

    def start(self, tasks: Quadratics, slopes: Tensor) -> _Shared:
        """Start from the mean of the tasks' own slopes, and their main axes about it."""
        mean = slopes.mean(0) * self.shared_mean
        basis = torch.cat([mean, 2 * leading_directions(slopes - mean, self.n_components)], 1)
        squares = (tasks.target - tasks.factor @ slopes).square().sum()
        residuals = torch.stack([squares, (tasks.n_rows - 1).sum()])
        return _Shared(basis, residuals, basis.new_zeros(basis.shape[1]))

    def improve(self, shared: _Shared, tasks: Quadratics) -> tuple[_Shared, Tensor]:
        """Code all tasks, solve for the basis, and re-estimate the noise."""
        codes = self._codes(shared, tasks)[..., 0]
        penalty = self._penalties.on_basis(codes.T @ codes, len(codes), _units(shared, tasks))
        basis = solve_batch(tasks.factor, tasks.target, codes, penalty, start=shared.basis)
        slopes = (codes @ basis.T)[..., None]
        squares = (tasks.target - tasks.factor @ slopes).square().sum()
        dof = (tasks.n_rows - 1 - codes[:, 1:].count_nonzero(1)).clamp_min(0).sum()
        residuals = torch.stack([squares * (dof > 0), dof])
        usage = codes.square().mean(0).sqrt()
        return _Shared(basis, residuals, usage), tasks.with_intercept(slopes)

    def weights(self, shared: _Shared, tasks: Quadratics) -> Tensor:
        """Code the tasks on the basis."""
        return tasks.with_intercept(shared.basis @ self._codes(shared, tasks))

    def components(self) -> dict[str, Tensor]:
        """Return the mean, and the components in use at the typical size of their codes."""
        shared = self.shared.peek()
        parts = enumerate((shared.basis * shared.usage).T if shared else ())
        return {f"part {index}" if index else "mean": part for index, part in parts if part.any()}

    def _codes(self, shared: _Shared, tasks: Quadratics) -> Tensor:
        coder = self._penalties.coder(tasks.factor, tasks.target, _units(shared, tasks))
        return coder.codes(shared.basis)


def _units(shared: _Shared, tasks: Quadratics) -> Units:
    variance = tasks.variance if tasks.regression else None
    return Units.of(len(shared.basis), variance, shared.residuals)
