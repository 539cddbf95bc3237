"""Fitting one member: its shared weights, and the prior of its tasks' heads."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor

from torch_lifelong.learners.auto import scales, variances
from torch_lifelong.learners.auto.heads import Heads, Prior
from torch_lifelong.learners.auto.terms import Design
from torch_lifelong.learners.auto.variances import OWN_PRIORS, SHARED_PRIORS, Variances
from torch_lifelong.numerics.linalg import cholesky, whiten

TASK_FOLDS = 8  # The number of folds of tasks, each of which is predicted as if it were new.
UNCORRELATED_STEPS = 3  # For this many steps, a task's weights are independent under the prior.
EXTRA_SHRINKAGE = 5.0  # The factor on the prior against correlations when noise is estimated too.


class Fit:
    """Maximises the marginal likelihood over batches of heads, which share one design.

    Attributes:
        beta: The mean of the shared weights.
        root: A square root of their covariance.
        coupling: For each batch, ``V^-1 P root``, by which uncertainty in beta reaches the heads.
    """

    def __init__(self, design: Design, heads: Sequence[Heads], unit: Tensor) -> None:
        self.heads, self.link, self.unit = heads, heads[0].link, unit
        self.shared = Variances.of(design.shared, SHARED_PRIORS, unit)
        self.own = Variances.of(design.correlated + design.own, OWN_PRIORS, unit)
        self.n_correlated = len(design.correlated)
        c = sum(len(term.pairs) for term in design.correlated)
        noise = unit.new_tensor([1.0, 0.1 * self.link.has_noise])
        self.first_noise = unit * unit.new_tensor([0.3, 0.0]) if self.link.is_linear else noise
        deviations, shares = self.own.deviations, scales.initial_shares(unit).repeat(2, 1)
        self.prior = Prior(deviations[:c].diag(), deviations[c:], self.first_noise, shares)
        self.wishart: tuple[Tensor, Tensor] | None = None  # its centre and weight, once chosen

    @property
    def design(self) -> Design:
        """The design, without the terms that have been pruned."""
        own, c = self.own.terms, self.n_correlated
        return Design(self.shared.terms, own[:c], own[c:])

    def run(self, steps: int) -> Self:
        """Alternate between the posterior and the prior, and end on the posterior."""
        for step in range(steps):
            self._posterior(inner=3)
            self._step(correlate=step >= UNCORRELATED_STEPS)
            if step:
                self._prune()
        self._posterior(inner=0)
        return self

    def without(
        self, hidden: Sequence[Tensor], columns: Sequence[tuple[Tensor, Tensor]], steps: int
    ) -> Self:
        """Return a copy that is refitted without the ``hidden`` rows, on new ``P`` and ``Z``."""
        fit = copy(self)
        fit.heads = list(map(copy, self.heads))
        for heads, is_hidden, (p, z) in zip(fit.heads, hidden, columns, strict=True):
            heads.weights, heads.p, heads.z = heads.weights * ~is_hidden, p, z
        for _ in range(steps):
            fit._posterior(inner=3)
            fit._step(correlate=True)
        fit._posterior(inner=0)
        return fit

    def for_new_tasks(self, folds: Sequence[Tensor], p: Sequence[Tensor]) -> list[Tensor]:
        """Return shared scores and their variances ``(2, B, n)``, from the other folds' tasks."""
        moments = [heads.y.new_zeros(2, *heads.y.shape) for heads in self.heads]
        for fold in range(TASK_FOLDS):
            held_out = [(fold_ids == fold).nonzero()[:, 0] for fold_ids in folds]
            parts = zip(self.scaled, self.solved, held_out, strict=True)
            beta, root = self._shared(self.gram - _gram([(a[at], b[at]) for a, b, at in parts]))
            for columns, at, result in zip(p, held_out, moments, strict=True):
                result[0, at] = columns[at] @ beta
                result[1, at] = (columns[at] @ root).square().sum(-1)
        return moments

    @property
    def _unit(self) -> Tensor:
        """The variance to which the initial guesses of the terms' variances are relative."""
        return self.prior.noise[0] if self.link.is_linear else self.unit

    def _posterior(self, inner: int) -> None:
        """Integrate the heads out, step the shared variances ``inner`` times, and solve all."""
        self.scaled, self.solved = [], []  # for each batch, [P y] and V^-1 [P y]
        for heads in self.heads:
            heads.condition(self.prior)
            both = torch.cat([heads.p, heads.response[..., None]], -1).mul_(heads.scale[..., None])
            self.scaled.append(both)
            self.solved.append(heads.solve_covariance(both))
        self.gram = _gram(list(zip(self.scaled, self.solved, strict=True)))
        for _ in range(inner):
            beta, root = self._shared(self.gram)
            deviations = self._deviations()
            dof = (1 - (root / deviations[:, None]).square().sum(1)).clamp_min(0)
            self.shared = self.shared.step((beta / deviations).square(), dof, self._unit)
        self.beta, self.root = self._shared(self.gram)
        self.coupling = [solved[..., :-1] @ self.root for solved in self.solved]
        for heads, coupling in zip(self.heads, self.coupling, strict=True):
            heads.solve(heads.p @ self.beta, coupling)

    def _deviations(self) -> Tensor:
        """Return the prior standard deviations of the shared weights. The intercept's is wide."""
        deviations = self.shared.deviations
        deviations[0] = ((100 if self.link.has_noise else 10) * self.unit).sqrt()
        return deviations

    def _shared(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of the shared weights, and a root of their covariance."""
        deviations = self._deviations()
        inner = gram[:-1, :-1] * deviations * deviations[:, None]
        inner = (inner + inner.T) / 2
        try:
            factor = cholesky(inner.clone(), 1 + 1e-9 * inner.diagonal())
        except RuntimeError:  # With hardly any noise, rounding can make the matrix indefinite.
            factor = cholesky(inner, 1 - 2 * torch.linalg.eigvalsh(inner)[0])
        root = whiten(factor, deviations.diag()).T
        return root @ (root.T @ gram[:-1, -1]), root

    def _step(self, correlate: bool) -> None:
        """Take one step in the prior of the heads, with or without correlations."""
        c, root = len(self.prior.root), self.prior.root
        dofs, explained = [], torch.zeros_like(root)
        for heads, coupling in zip(self.heads, self.coupling, strict=True):
            z = heads.scaled
            solved = heads.solve_covariance(z)
            solved -= coupling @ coupling.mT @ z if heads.is_dual else coupling @ (coupling.mT @ z)
            dofs.append((z * solved).sum(1))
            explained += _gram([(z[..., :c], solved[..., :c])])
        mean, dof = torch.cat([heads.mean for heads in self.heads]), torch.cat(dofs).clamp_min(0)
        self.own = self.own.step(mean.square().sum(0), dof.sum(0), self._unit)
        deviations = self.own.deviations
        if correlate and c > 1:
            outer = mean[:, :c].T @ mean[:, :c]
            if self.wishart is None:
                weight = variances.shrinkage(outer - explained, dof[:, :c])
                self.wishart = deviations[:c], weight * EXTRA_SHRINKAGE**self.link.has_noise
            root = variances.correlated(root, outer, explained, *self.wishart)
        else:
            root = deviations[:c].diag()
        self._step_tasks(Prior(root, deviations[c:], self._noise(), self.prior.shares))

    def _noise(self) -> Tensor:
        """Return the next factors of the two parts of the noise."""
        if not self.link.has_noise:
            return self.prior.noise
        sums = []
        for heads in self.heads:
            shares = heads.parts / heads.parts.sum(-1, keepdim=True)
            sums.append(heads.by_row.flatten(1) @ shares.flatten(0, 1))
        squares, dof = torch.stack(sums).sum(0)
        first = self.first_noise * self.unit.new_tensor([1, 0])
        weight = 0.5 / (1 + dof.sum()) ** 2 if self.link.is_linear else 1.0
        noise = self.prior.noise * squares + weight * first
        noise = noise / (dof + weight * (first > 0)).clamp_min(1e-9)
        return noise.maximum(first * (1e-9 if self.link.is_linear else 0.01))

    def _step_tasks(self, prior: Prior) -> None:
        """Update each task's variance factors, move their medians into the prior, and adopt it."""
        batches = [(heads.squares, heads.dof, heads.factors[..., 0]) for heads in self.heads]
        squares, dof, factors = (torch.cat(parts, 1) for parts in zip(*batches, strict=True))
        # Divide out the change that is common to all tasks, as the prior has already taken it.
        common = ((squares / factors).sum(1) + 1e-9) / (dof.sum(1) + 1e-9)
        evidence = scales.Evidence(squares / common.clamp(1e-6, 1e6)[:, None], dof)
        shares = evidence.shares(prior.shares)
        factors = evidence.factors(shares)
        medians = factors.quantile(0.5, 1, keepdim=True)
        parts = (factors / medians).split([len(heads.y) for heads in self.heads], 1)
        for heads, part in zip(self.heads, parts, strict=True):
            heads.adapt(part)
        noise, size = medians.flatten()
        self.own = self.own._replace(values=self.own.values * size)
        std = size.sqrt()
        self.prior = Prior(prior.root * std, prior.deviations * std, prior.noise * noise, shares)

    def _prune(self) -> None:
        """Drop the terms whose variances have vanished, and their columns."""
        self.shared, p_columns = self.shared.pruned(1)
        self.own, z_columns = self.own.pruned(self.n_correlated)
        self.prior = self.prior._replace(deviations=self.own.deviations[len(self.prior.root) :])
        for heads in self.heads:
            if len(p_columns) < heads.p.shape[-1]:
                heads.p = heads.p[..., p_columns]
            if len(z_columns) < heads.z.shape[-1]:
                heads.z = heads.z[..., z_columns]


def _gram(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Sum ``a^T b`` over all rows of all batches."""
    return torch.stack([a.flatten(0, 1).T @ b.flatten(0, 1) for a, b in pairs]).sum(0)
