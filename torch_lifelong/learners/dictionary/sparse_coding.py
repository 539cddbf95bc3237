"""Sparse coding of tasks, with constraints in place of penalties."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.errors import require_count, require_positive
from torch_lifelong.learners.batch.learner import BatchLearner
from torch_lifelong.learners.batch.quadratics import Quadratics
from torch_lifelong.numerics.lasso import lasso_within
from torch_lifelong.utils.random import RandomStream

STEPS = 25


class _Shared(NamedTuple):
    atoms: Tensor  # (d, k)


class SparseCoding(BatchLearner[_Shared]):
    """Minimises the tasks' mean training loss over short atoms and codes of bounded l1 norm.

    Use it when each task draws on a few of many atoms, and the noise is low. A task that comes
    after a fit is coded on the atoms as they stand.

    Reference: Maurer, Pontil and Romera-Paredes, "Sparse coding for multitask and transfer
    learning" (2013).

    Args:
        n_components: The number of atoms; by default half the features, and at most 32.
        radius: The most that a code's l1 norm may be, in standard deviations of the target.
        setting: As in ``GOMTL``, and so are ``tolerance`` and ``max_rounds``.
        seed: Jitters the first atoms.

    >>> from torch_lifelong import Task
    >>> learner = SparseCoding(n_components=1, radius=3)
    >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 1.0], [1.0, 3.0]])
    >>> for size in (1, 3, 2):
    ...     _ = learner.learn(Task(f"size {size}", x, size * (x[:, 0] - x[:, 1])))
    >>> learner.consolidate()
    >>> learner.solve(Task("new", x[:2], [2, -2])).predict([[3, 0]]).round().tolist()
    [6.0]
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        radius: float = 1.0,
        setting: str | None = None,
        tolerance: float = 1e-3,
        max_rounds: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__(_Shared, setting, tolerance, max_rounds)
        require_count("n_components", n_components, optional=True)
        require_positive("radius", radius)
        require_count("seed", seed, least=0)
        self.n_components, self.radius, self.seed = n_components, radius, seed

    def start(self, tasks: Quadratics, slopes: Tensor) -> _Shared:
        """Start each atom at a random mix of the tasks' own slopes."""
        draws = RandomStream(slopes, self.seed)
        count = self.n_components or min(slopes.shape[1] // 2, 32) or 1
        atoms = slopes[..., 0].T @ draws.normal(len(slopes), count)
        atoms = atoms + 1e-3 * tasks.variance.sqrt() * draws.normal(*atoms.shape)
        return _Shared(torch.nn.functional.normalize(atoms, dim=0, eps=1e-200))

    def improve(self, shared: _Shared, tasks: Quadratics) -> tuple[_Shared, Tensor]:
        """Code all tasks, and then fit the atoms to those codes."""
        codes, scale = self._codes(shared, tasks), tasks.n_rows.rsqrt()[:, None, None]
        atoms = fit_atoms(scale * tasks.factor, scale * tasks.target, codes, shared.atoms)
        return _Shared(atoms), tasks.with_intercept(atoms @ codes[..., None])

    def weights(self, shared: _Shared, tasks: Quadratics) -> Tensor:
        """Solve each task's constrained lasso on the atoms."""
        return tasks.with_intercept(shared.atoms @ self._codes(shared, tasks)[..., None])

    def components(self) -> dict[str, Tensor]:
        """Return the atoms."""
        atoms = self.shared.value.atoms.T if self.shared else ()
        return {f"atom {index}": atom for index, atom in enumerate(atoms, 1)}

    def _codes(self, shared: _Shared, tasks: Quadratics) -> Tensor:
        seen = tasks.factor @ shared.atoms
        radius = self.radius * tasks.variance.sqrt()
        return lasso_within(seen.mT @ seen, (tasks.target.mT @ seen)[:, 0], radius)


def atoms_gradient(factor: Tensor, target: Tensor, codes: Tensor, atoms: Tensor) -> Tensor:
    """Return the gradient ``(d, k)`` of ``sum_t |factor_t atoms codes_t - target_t|^2 / 2``.

    The shapes are ``(tasks, r, d)``, ``(tasks, r, 1)`` and ``(tasks, k)``.
    """
    errors = factor @ (codes @ atoms.T)[..., None] - target
    return (errors.mT @ factor)[:, 0].T @ codes


def fit_atoms(
    factor: Tensor, target: Tensor, codes: Tensor, atoms: Tensor, steps: int = STEPS
) -> Tensor:
    """Lower that loss by accelerated projected gradient, with a step of its own for each atom."""
    # By Gershgorin, these bound the curvature. A task's is bounded by its Gram matrix's norm.
    sizes = torch.linalg.matrix_norm(factor @ factor.mT)
    curvature = ((codes.T * sizes) @ codes).abs().sum(1)
    curvature = curvature + (curvature == 0)
    ahead = atoms
    for step in range(steps):
        moved = ahead - atoms_gradient(factor, target, codes, ahead) / curvature
        moved = moved / moved.norm(dim=0).clamp_min(1)
        atoms, ahead = moved, moved + step / (step + 3) * (moved - atoms)
    return atoms
