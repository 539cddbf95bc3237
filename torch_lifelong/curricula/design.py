"""Bayesian experimental design: by how much the labels of a task or a row would lower the error."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_lifelong.curricula.posterior import Posterior, shrinkage, symmetrised
from torch_lifelong.numerics.batches import by_row

# How many rows are followed from choice to choice, and among how many tasks they are spread.
SHORTLIST, SHORTLISTED_TASKS = 512, 128


class _Outcome(NamedTuple):
    """What each task's posterior would be with all of its rows labelled."""

    own: Tensor
    view: Tensor
    precision: Tensor  # the further precision on the shared vectors, as the task loads on them


class TaskGains:
    """The fall in error from labelling all of a task's rows.

    Args:
        posterior: Is changed by ``take``.
        transfer: Count only the error that would be left once each task had its own labels too.
    """

    def __init__(self, posterior: Posterior, *, transfer: bool = False) -> None:
        self.posterior, self.transfer = posterior, transfer
        kept = shrinkage(posterior.own, posterior.offered)
        view = kept @ posterior.view
        precision = symmetrised(posterior.view.mT @ posterior.offered @ view)
        self.after = _Outcome(symmetrised(kept @ posterior.own), view, precision)

    def gains(self) -> Tensor:
        """Return ``(T,)``."""
        current, after = self.posterior, self.after
        stakes = current.stakes(after.view if self.transfer else current.view)
        shared = current.seen(current.shared)
        kept = shrinkage(shared, after.precision)
        gains = _traces(
            current.seen(current.shared @ stakes @ current.shared), after.precision @ kept
        )
        if not self.transfer:
            before, then = (view.mT @ current.inputs @ view for view in (current.view, after.view))
            gains += _traces(current.inputs, current.own - after.own) + _traces(
                before - then, kept @ shared
            )
        return gains + self._on_covariance()

    def shortlist(self, scores: Tensor) -> tuple[Tensor, Self]:
        """Return all the tasks, as they are few beside rows."""
        return torch.arange(len(scores), device=scores.device), self

    def rivals(self, task: int) -> slice:
        """Return the candidates among which a task may have twins."""
        return slice(None)

    def twins(self, task: int) -> Tensor:
        """Mark the tasks that offer the same rows as this one, and have the same posterior."""
        current = self.posterior
        parts = (matrix.flatten(1) for matrix in (current.offered, current.own, current.loadings))
        close = [(x - x[task]).abs().amax(1) <= 1e-9 * x[task].abs().max() for x in parts]
        return torch.stack(close).all(0)

    def take(self, task: int) -> None:
        """Go on as if the task had been labelled."""
        values, vectors = torch.linalg.eigh(self.posterior.offered[task])
        self.posterior.condition(task, (vectors * values.clamp_min(0).sqrt()).T)

    def _on_covariance(self) -> Tensor:
        """Return the fall in the error that comes from misjudging how tasks differ.

        Along its own axes the covariance's entries are taken as independent. A task that has the
        precision ``q_a`` on the deviation along each adds ``q_a q_b`` to the Fisher information of
        an entry, and an error in that entry moves a task's weights in proportion to its ``q_b``.
        """
        current, after = self.posterior, self.after
        values, vectors = torch.linalg.eigh(current.model.own)
        root = vectors * values.clamp_min(0).sqrt()
        stakes = after.view.mT @ current.inputs @ after.view
        known, added, stakes = (
            (root * (matrix @ root)).sum(1)
            for matrix in (current.precision, after.precision, stakes)
        )
        then = (known + added).clamp(0, 1)
        weights = stakes.T @ then
        weights.diagonal().mul_(2)
        information = (known.T * current.counts) @ known + current.model.dof
        more = then[:, :, None] * then[:, None] - known[:, :, None] * known[:, None]
        return (weights * (1 / information - 1 / (information + more))).sum((1, 2))


class RowGains:
    """The fall in error from labelling a row: ``k' H k / (k(x, x) + noise)``.

    Here ``k`` is the covariance of its score with those of the rows that matter.

    Args:
        posterior: Is changed as rows are taken.
        robust: Let a row's noise go with the square of its leverage. A yes or no at an outlying row
            says less than a linear logit expects, and misleads most if the truth bends.
    """

    def __init__(self, posterior: Posterior, *, robust: bool = False) -> None:
        self.posterior, self.design = posterior, posterior.model.design
        sizes = torch.tensor(posterior.sizes, device=self.design.device)
        self.tasks, self.stops = torch.repeat_interleave(sizes), sizes.cumsum(0).tolist()
        self.noise = posterior.model.dispersion[self.tasks] / posterior.model.curvature
        if robust:
            inverse = torch.linalg.pinv(self.design.T @ self.design, rtol=1e-8, hermitian=True)
            leverages = (self.design @ inverse).mul_(self.design).sum(1)
            self.noise *= (leverages / leverages.mean()).clamp_min(0.5).square()
        mixture = torch.arange(1, self.design.shape[1] + 1).to(self.design).sin()
        self._hashes = self.design @ mixture

    def gains(self) -> Tensor:
        """Return ``(n,)``."""
        current = self.posterior
        weighed = current.shared @ current.stakes(current.view) @ current.shared
        shared, others = (
            current.view @ current.seen(matrix) @ current.view.mT
            for matrix in (current.shared, weighed)
        )
        forms = (
            current.own + shared,
            others + current.own @ current.inputs @ (current.own + 2 * shared),
        )

        def quadratics(tasks: Tensor, x: Tensor) -> Tensor:
            return torch.stack([(x @ form[tasks]).mul_(x).sum(2) for form in forms], 2)

        variances, squares = by_row(quadratics, self.design, current.sizes).T
        return _gains(variances, squares, self.noise)

    def shortlist(self, scores: Tensor) -> tuple[Tensor, "_Shortlist"]:
        """Return the rows that score highest, with a limit on those of one task."""
        order = scores.argsort(descending=True, stable=True)
        order = order[scores[order] > -torch.inf]
        tasks, within = self.tasks[order].sort(stable=True)
        ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(tasks, tasks)
        most = SHORTLIST // min(len(tasks.unique_consecutive()), SHORTLISTED_TASKS)
        is_over = torch.empty_like(ranks).index_copy_(0, within, (ranks >= most).long())
        rows = order[is_over.argsort(stable=True)[:SHORTLIST]].sort().values
        return rows, _Shortlist(
            self.posterior, self.design[rows], self.tasks[rows], self.noise[rows]
        )

    def rivals(self, row: int) -> slice:
        """Return the rows of a row's task."""
        task = int(self.tasks[row])
        return slice(self.stops[task] - self.posterior.sizes[task], self.stops[task])

    def twins(self, row: int) -> Tensor:
        """Mark those of its rivals that have the same inputs."""
        return (self._hashes[self.rivals(row)] - self._hashes[row]).abs() < 1e-10


class _Shortlist:
    """``k(x, y)`` and ``k_x' H k_y`` for all pairs of a few rows, kept up by rank-one updates."""

    def __init__(self, current: Posterior, x: Tensor, tasks: Tensor, noise: Tensor) -> None:
        self.posterior, self.x, self.tasks, self.noise = current, x, tasks.tolist(), noise
        present, sizes = tasks.unique_consecutive(return_counts=True)

        def times(matrices: Tensor, rows: Tensor) -> Tensor:
            return by_row(lambda at, padded: padded @ matrices[present[at]], rows, sizes.tolist())

        def loaded(rows: Tensor) -> Tensor:
            viewed = times(current.view, rows)
            return (current.loadings[tasks, :, None] * viewed[:, None]).flatten(1)

        deviations, same = times(current.own, x), tasks[:, None] == tasks
        weighed, seen = times(current.inputs, deviations), loaded(x)
        moved = seen @ current.shared
        mixed = loaded(weighed) @ moved.T
        self.covariance = same * (deviations @ x.T) + moved @ seen.T
        self.squares = same * (weighed @ deviations.T) + mixed + mixed.T
        self.squares += moved @ current.stakes(current.view) @ moved.T

    def gains(self) -> Tensor:
        return _gains(self.covariance.diagonal(), self.squares.diagonal(), self.noise)

    def take(self, row: int) -> None:
        column, squares = self.covariance[row].clone(), self.squares[row]
        shares = column / (column[row].clamp_min(0) + self.noise[row])
        half = squares - squares[row] / 2 * shares
        self.covariance.addr_(shares, column, alpha=-1)
        self.squares.addmm_(torch.stack([shares, half], 1), torch.stack([half, shares]), alpha=-1)
        self.posterior.condition(self.tasks[row], self.x[row, None] * self.noise[row].rsqrt())


def _gains(variances: Tensor, squares: Tensor, noise: Tensor) -> Tensor:
    return squares.clamp_min(0) / (variances.clamp_min(0) + noise)


def _traces(symmetric: Tensor, other: Tensor) -> Tensor:
    return (symmetric * other).sum((1, 2))
