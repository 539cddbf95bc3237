"""A dictionary of atoms in the unit ball, fitted to tasks whose codes are fixed."""

import torch
from torch import Tensor

STEPS = 25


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
