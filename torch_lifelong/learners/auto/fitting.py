"""Fit one representation: its shared weights, and the prior of its heads."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor

from torch_lifelong.learners.auto import scales, variances
from torch_lifelong.learners.auto.heads import Heads, Prior
from torch_lifelong.learners.auto.terms import Design
from torch_lifelong.learners.auto.variances import OWN_BELIEFS, SHARED_BELIEFS, Variances
from torch_lifelong.numerics.linalg import cholesky, whiten

TASK_FOLDS = 8
# The step after which a task's weights may be correlated.
SETTLING = 2
# Where the noise is estimated too, the belief in no correlation counts several times over.
CAUTION = 5.0


class Fit:
    """Maximises the marginal likelihood over batches of heads, which share one design.

    Attributes:
        beta: The mean of the shared weights.
        root: A root of their covariance.
        reach: For each batch, as ``Heads.solve`` takes it.
    """

    def __init__(self, design: Design, heads: Sequence[Heads], unit: Tensor) -> None:
        self.heads, self.link, self.unit = heads, heads[0].link, unit
        self.shared = Variances.of(design.shared, SHARED_BELIEFS, unit)
        self.own = Variances.of(design.correlated + design.own, OWN_BELIEFS, unit)
        self.n_correlated = len(design.correlated)
        c, deviations = sum(len(term.pairs) for term in design.correlated), self.own.deviations
        noise = unit.new_tensor([1.0, 0.1 * self.link.has_noise])
        self.first_noise = unit * unit.new_tensor([0.3, 0.0]) if self.link.is_linear else noise
        shares = scales.initial_shares(unit).repeat(2, 1)
        self.prior = Prior(deviations[:c].diag(), deviations[c:], self.first_noise, shares)
        self.wishart: tuple[Tensor, Tensor] | None = None

    @property
    def design(self) -> Design:
        """Without the terms that have been dropped."""
        own, c = self.own.terms, self.n_correlated
        return Design(self.shared.terms, own[:c], own[c:])

    def run(self, steps: int) -> Self:
        """Iterate, and end on the posterior under the last prior."""
        for step in range(steps):
            self._posterior(inner=3)
            self._step(correlate=step > SETTLING)
            if step:
                self._prune()
        self._posterior(inner=0)
        return self

    def without(
        self, hidden: Sequence[Tensor], columns: Sequence[tuple[Tensor, Tensor]], steps: int
    ) -> Self:
        """Return a copy that has gone on without some rows, on other values of the same columns."""
        fit = copy(self)
        fit.heads = list(map(copy, self.heads))
        for heads, own, (p, z) in zip(fit.heads, hidden, columns, strict=True):
            heads.weights, heads.p, heads.z = heads.weights * ~own, p, z
        for _ in range(steps):
            fit._posterior(inner=3)
            fit._step(correlate=True)
        fit._posterior(inner=0)
        return fit

    def for_new_tasks(self, folds: Sequence[Tensor], p: Sequence[Tensor]) -> list[Tensor]:
        """Return shared scores and their variances ``(2, B, n)``, from the other folds' tasks."""
        found = [heads.y.new_zeros(2, *heads.y.shape) for heads in self.heads]
        for fold in range(TASK_FOLDS):
            chosen = [(own == fold).nonzero()[:, 0] for own in folds]
            parts = zip(self.scaled, self.precise, chosen, strict=True)
            beta, root = self._shared(self.gram - _gram([(a[own], b[own]) for a, b, own in parts]))
            for columns, own, both in zip(p, chosen, found, strict=True):
                both[:, own] = torch.stack(
                    [columns[own] @ beta, (columns[own] @ root).square().sum(-1)]
                )
        return found

    @property
    def _unit(self) -> Tensor:
        """What the guesses of the variances are measured in."""
        return self.prior.noise[0] if self.link.is_linear else self.unit

    def _posterior(self, inner: int) -> None:
        """Integrate the heads out, solve for the shared weights, and then solve the heads."""
        self.scaled, self.precise = [], []
        for heads in self.heads:
            heads.condition(self.prior)
            both = torch.cat([heads.p, heads.response[..., None]], -1).mul_(heads.scale[..., None])
            self.scaled.append(both)
            self.precise.append(heads.precise(both))
        self.gram = _gram(list(zip(self.scaled, self.precise, strict=True)))
        for _ in range(inner):
            beta, root = self._shared(self.gram)
            deviations = self._deviations()
            dof = 1 - (root / deviations[:, None]).square().sum(1)
            self.shared = self.shared.step(
                (beta / deviations).square(), dof.clamp_min(0), self._unit
            )
        self.beta, self.root = self._shared(self.gram)
        self.reach = [each[..., :-1] @ self.root for each in self.precise]
        for heads, reach in zip(self.heads, self.reach, strict=True):
            heads.solve(heads.p @ self.beta, reach)

    def _deviations(self) -> Tensor:
        """Return those of the shared weights. The intercept's is vague."""
        deviations = self.shared.deviations
        deviations[0] = ((100 if self.link.has_noise else 10) * self.unit).sqrt()
        return deviations

    def _shared(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of the shared weights, and a root of their covariance."""
        deviations = self._deviations()
        inner = gram[:-1, :-1] * deviations * deviations[:, None]
        inner = (inner + inner.T) / 2
        root = whiten(cholesky(inner, 1 + 1e-9 * inner.diagonal()), deviations.diag()).T
        return root @ (root.T @ gram[:-1, -1]), root

    def _step(self, correlate: bool) -> None:
        """Step the prior of the heads."""
        c, root = len(self.prior.root), self.prior.root
        dofs, seen = [], torch.zeros_like(root)
        for heads, reach in zip(self.heads, self.reach, strict=True):
            z = heads.scaled
            precise = heads.precise(z)
            precise -= reach @ reach.mT @ z if heads.is_dual else reach @ (reach.mT @ z)
            dofs.append((z * precise).sum(1))
            seen += _gram([(z[..., :c], precise[..., :c])])
        mean, dof = torch.cat([heads.mean for heads in self.heads]), torch.cat(dofs).clamp_min(0)
        self.own = self.own.step(mean.square().sum(0), dof.sum(0), self._unit)
        deviations = self.own.deviations
        if correlate and c > 1:
            outer = mean[:, :c].T @ mean[:, :c]
            self.wishart = self.wishart or (
                deviations[:c],
                variances.shrinkage(outer - seen, dof[:, :c]) * CAUTION**self.link.has_noise,
            )
            root = variances.correlated(root, outer, seen, *self.wishart)
        else:
            root = deviations[:c].diag()
        self._step_tasks(Prior(root, deviations[c:], self._noise(), self.prior.shares))

    def _noise(self) -> Tensor:
        """Return the next factors of the two parts of the noise."""
        if not self.link.has_noise:
            return self.prior.noise
        sums = [
            heads.by_row.flatten(1)
            @ (heads.parts / heads.parts.sum(-1, keepdim=True)).flatten(0, 1)
            for heads in self.heads
        ]
        squares, dof = torch.stack(sums).sum(0)
        first = self.first_noise * self.unit.new_tensor([1, 0])
        weight = 0.5 / (1 + dof.sum()) ** 2 if self.link.is_linear else 1.0
        noise = self.prior.noise * squares + weight * first
        noise = noise / (dof + weight * (first > 0)).clamp_min(1e-9)
        return noise.maximum(first * (1e-9 if self.link.is_linear else 0.01))

    def _step_tasks(self, prior: Prior) -> None:
        """Step each task's factors, keep their medians at 1, and adopt the prior."""
        each = [(heads.squares, heads.dof, heads.factors[..., 0]) for heads in self.heads]
        squares, dof, factors = (torch.cat(parts, 1) for parts in zip(*each, strict=True))
        # What all tasks ask for has gone into the prior already.
        taken = ((squares / factors).sum(1) + 1e-9) / (dof.sum(1) + 1e-9)
        taken = taken.clamp(1e-6, 1e6)[:, None]
        evidence = scales.Evidence(squares / taken, dof)
        prior = prior._replace(shares=evidence.shares(prior.shares))
        factors = evidence.factors(prior.shares)
        middle = factors.quantile(0.5, 1, keepdim=True)
        parts = (factors / middle).split([len(heads.y) for heads in self.heads], 1)
        for heads, own in zip(self.heads, parts, strict=True):
            heads.adapt(own)
        noise, size = middle.flatten()
        self.own = self.own._replace(values=self.own.values * size)
        self.prior = Prior(
            prior.root * size.sqrt(),
            prior.deviations * size.sqrt(),
            prior.noise * noise,
            prior.shares,
        )

    def _prune(self) -> None:
        self.shared, shared = self.shared.pruned(1)
        self.own, own = self.own.pruned(self.n_correlated)
        self.prior = self.prior._replace(deviations=self.own.deviations[len(self.prior.root) :])
        for heads in self.heads:
            if len(shared) < heads.p.shape[-1]:
                heads.p = heads.p[..., shared]
            if len(own) < heads.z.shape[-1]:
                heads.z = heads.z[..., own]


def _gram(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Sum ``a^T b`` over all rows of all batches."""
    return torch.stack([a.flatten(0, 1).T @ b.flatten(0, 1) for a, b in pairs]).sum(0)
