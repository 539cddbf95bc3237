"""The variances of a design's terms, and their steps toward the greatest marginal likelihood.

Each takes the fixed-point step of MacKay (1992): it is multiplied by its whitened weights' sum
of squares, and divided by its effective degrees of freedom.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_lifelong.learners.auto.terms import Term
from torch_lifelong.numerics.linalg import cholesky, whiten

# By family, two prior weights in degrees of freedom: that of the family's variance in a term's,
# and that of the initial guess in the family's. A family that is not listed has neither.
SHARED_PRIORS = {"level": (0, 0.5), "slopes": (1, 0.5), "parents": (0, 0.3), "curves": (0.1, 0)}
OWN_PRIORS = {"level": (0, 0.5), "slopes": (8, 0.3), "trend": (0, 0.3)}
STRETCH = 0.5  # Each step goes this much further on the log scale, as plain steps converge slowly.
# These two apply only to terms whose initial guess has no prior weight.
PENALTY_DOF = 0.1  # The degrees of freedom added to a term's, which shrink its variance toward 0.
PRUNED_DOF = 0.08  # A term is pruned below this many effective degrees of freedom.


class Variances(NamedTuple):
    """One variance for each of ``m`` terms, which have ``k`` columns in all."""

    terms: list[Term]
    term: Tensor  # (k,) the index of each column's term
    in_term: Tensor  # (m, k) 1 for a term's columns
    same_family: Tensor  # (m, m) 1 for two terms of one family
    family_weight: Tensor  # (m,) the prior weight of the family's variance
    guess_weight: Tensor  # (m,) the prior weight of the initial guess
    weighted_guess: Tensor  # (m,) that times the guess, which is relative to a unit
    added_dof: Tensor  # (m,) the family's weight, and any penalty
    values: Tensor  # (m,) the variances
    dof: Tensor  # (m,) each term's effective degrees of freedom at the last step

    @classmethod
    def of(cls, terms: list[Term], priors: Mapping[str, Sequence[float]], unit: Tensor) -> Self:
        """Start from guesses that are proportional to ``unit``, the variance of the scores."""
        families = [term.family for term in terms]
        indices = [index for index, term in enumerate(terms) for _ in term.pairs]
        same = unit.new_tensor([[a == b for a in families] for b in families])
        by_family, by_guess = unit.new_tensor([priors.get(name, (0, 0)) for name in families]).T
        guess = unit.new_tensor([1 if name == "level" else 0.3 for name in families]) / same.sum(1)
        term, dof = unit.new_tensor(indices, dtype=torch.long), torch.ones_like(guess)
        in_term = (term == torch.arange(len(terms), device=unit.device)[:, None]).to(unit)
        # A term that has a guess but no family weight takes its family's variance outright.
        by_family = by_family + 1e6 * ((by_family == 0) & (by_guess > 0))
        weights = by_family, by_guess, by_guess * guess, by_family + PENALTY_DOF * (by_guess == 0)
        return cls(terms, term, in_term, same, *weights, guess * unit, dof)

    @property
    def deviations(self) -> Tensor:
        """The prior standard deviation of each column's weight."""
        return self.values.sqrt()[self.term]

    def step(self, squares: Tensor, dof: Tensor, unit: Tensor) -> "Variances":
        """Update the variances from each column's squared whitened weight and its ``dof``."""
        squares, dof = self.values * (self.in_term @ squares), (self.in_term @ dof).clamp_min(1e-12)
        family = torch.addmv(self.weighted_guess * unit, self.same_family, squares)
        family /= torch.addmv(self.guess_weight, self.same_family, dof)
        values = squares.addcmul(self.family_weight, family) / (dof + self.added_dof)
        values *= (values / self.values).clamp_(1 / 4, 4) ** STRETCH
        return self._replace(values=values.clamp(1e-14, 1e6), dof=dof)

    def with_columns(self, variances: Tensor) -> "Variances":
        """Give each term the mean of its columns' variances."""
        return self._replace(values=self.in_term @ variances / self.in_term.sum(1))

    def resumed(self, earlier: "Variances", factor: Tensor | float) -> "Variances":
        """Take an earlier fit's variances of the terms that it had. Scale the others' guesses."""
        known = {(term.family, *term.pairs): at for at, term in enumerate(earlier.terms)}
        at = self.term.new_tensor([known.get((t.family, *t.pairs), -1) for t in self.terms])
        values = earlier.values[at].where(at >= 0, self.values * factor)
        return self._replace(values=values, dof=earlier.dof[at] * (at >= 0))

    def pruned(self, spared: int) -> tuple["Variances", Tensor]:
        """Drop vanished terms, except the first ``spared``. Also return the columns that remain."""
        kept = (self.dof > PRUNED_DOF) | (self.guess_weight > 0)
        kept[:spared] = True
        terms = list(compress(self.terms, kept.tolist()))
        if len(terms) == len(self.terms):
            return self, torch.arange(len(self.term), device=kept.device)
        columns = kept[self.term].nonzero()[:, 0]
        term = (kept.cumsum(0) - 1)[self.term[columns]]
        by_term = (field[kept] for field in self[4:])
        matrices = self.in_term[kept][:, columns], self.same_family[kept][:, kept]
        return Variances(terms, term, *matrices, *by_term), columns


def shrinkage(outer: Tensor, explained: Tensor, dof: Tensor) -> Tensor:
    """Return the weight, in tasks, of the prior against correlation, by the method of moments.

    Under an inverse Wishart prior of that weight, correlations have its inverse as their variance.
    ``dof`` is that of each weight of each task, and the other two are as for ``correlated``.
    """
    # Variances that have not yet converged must not pass for correlations.
    gradient = outer * (explained.trace() / outer.trace().clamp_min(1e-300)).clamp(0, 1) - explained
    off_diagonal = 1 - torch.eye(len(gradient), dtype=dof.dtype, device=dof.device)
    information = dof.T @ dof * off_diagonal
    signal = (gradient.square() * off_diagonal - information).sum()
    return 1 / (signal / information.square().sum().clamp_min(1e-300)).clamp(1e-3, 0.5)


def correlated(
    root: Tensor, outer: Tensor, explained: Tensor, target: Tensor, weight: Tensor
) -> Tensor:
    """Step a covariance's square root toward the mode under an inverse Wishart prior.

    Args:
        root: The current square root. ``outer`` and ``explained`` are whitened by it.
        outer: The sum over tasks of the outer products of the posterior means.
        explained: The sum over tasks of the prior covariance less the posterior covariance.
        target: The standard deviations at the prior's centre, up to a factor.
        weight: The weight of the prior, in tasks.
    """
    goal = whiten(root, target.diag())
    goal = goal @ goal.T
    goal = goal * len(goal) / goal.trace()
    values, vectors = torch.linalg.eigh((explained + explained.T) / 2)
    half = vectors * (values.clamp_min(0) + weight).rsqrt() @ vectors.T
    return root @ cholesky(half @ (outer + weight * goal) @ half, 1e-9)
