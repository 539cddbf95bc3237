"""The variances of a design's terms, and their steps toward the greatest marginal likelihood.

Each takes the fixed-point step of MacKay (1992): it is multiplied by its whitened weights' sum
of squares, over the degrees of freedom that the rows give them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.terms import Term
from torch_lifelong.numerics.linalg import cholesky, whiten

# The weight, in degrees of freedom, of a family's variance in a term's, and of the first guess
# in the family's. Other families have neither, so they vanish unless the rows ask for them.
SHARED_BELIEFS = {
    "level": (0.0, 0.5),
    "slopes": (1.0, 0.5),
    "parents": (0.0, 0.3),
    "curves": (0.1, 0.0),
}
OWN_BELIEFS = {"level": (0.0, 0.5), "slopes": (8.0, 0.3), "trend": (0.0, 0.3)}
# Such a term must also earn these degrees of freedom, and is dropped below the second number.
TOLL, VANISHED = 0.1, 0.08


class Variances(NamedTuple):
    """One variance for each of ``m`` terms, which have ``k`` columns in all."""

    terms: list[Term]
    term: Tensor  # (k,) of each column
    kin: Tensor  # (m, m) 1 for two terms of one family
    pull: Tensor  # (m,) these two are the beliefs
    belief: Tensor
    guess: Tensor
    values: Tensor
    dof: Tensor  # that the rows gave each term at the last step

    @classmethod
    def of(
        cls, terms: list[Term], beliefs: dict[str, tuple[float, float]], unit: Tensor
    ) -> "Variances":
        """Start from guesses, in the ``unit`` of the scores' variance."""
        families = [term.family for term in terms]
        indices = [index for index, term in enumerate(terms) for _ in term.pairs]
        kin = unit.new_tensor([[a == b for a in families] for b in families])
        pull, belief = unit.new_tensor([beliefs.get(each, (0.0, 0.0)) for each in families]).T
        guess = unit.new_tensor([1.0 if each == "level" else 0.3 for each in families]) / kin.sum(1)
        term = unit.new_tensor(indices, dtype=torch.long)
        return cls(terms, term, kin, pull, belief, guess, guess * unit, torch.ones_like(guess))

    @property
    def deviations(self) -> Tensor:
        """Those of the columns."""
        return self.values.sqrt()[self.term]

    def step(self, squares: Tensor, dof: Tensor, unit: Tensor) -> "Variances":
        """Take each column's whitened square and degrees of freedom."""
        member = (self.term == torch.arange(len(self.terms), device=dof.device)[:, None]).to(dof)
        squares, dof = self.values * (member @ squares), (member @ dof).clamp_min(1e-12)
        family = self.kin @ squares + self.belief * self.guess * unit
        family = family / (self.kin @ dof + self.belief)
        pull = self.pull + 1e6 * ((self.pull == 0) & (self.belief > 0))
        values = (squares + pull * family) / (dof + pull + TOLL * (self.belief == 0))
        return self._replace(values=values.clamp(1e-14, 1e6), dof=dof)

    def pruned(self, spared: int) -> tuple["Variances", Tensor]:
        """Drop terms that have vanished, except the first few. Also say which columns are left."""
        kept = (self.dof > VANISHED) | (self.belief > 0)
        kept[:spared] = True
        terms = [term for term, stays in zip(self.terms, kept.tolist(), strict=True) if stays]
        columns = kept[self.term].nonzero()[:, 0]
        term = (kept.cumsum(0) - 1)[self.term[columns]]
        return Variances(
            terms, term, self.kin[kept][:, kept], *(each[kept] for each in self[3:])
        ), columns


def shrinkage(gradient: Tensor, dof: Tensor) -> Tensor:
    """Return how many tasks' worth of belief to put in no correlation, by the method of moments.

    Under an inverse Wishart prior of that weight, correlations have its inverse as their variance.
    """
    apart = 1 - torch.eye(len(gradient), dtype=dof.dtype, device=dof.device)
    information = dof.T @ dof * apart
    signal = (gradient.square() * apart - information).sum()
    return 1 / (signal / information.square().sum().clamp_min(1e-300)).clamp(1e-3, 0.5)


def correlated(root: Tensor, outer: Tensor, seen: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Step a covariance's root toward the mode under an inverse Wishart prior.

    Args:
        root: The present one, by which the others are whitened.
        outer: The sum over tasks of the outer products of the posterior means.
        seen: The sum over tasks of the prior's covariance less the posterior's.
        target: The deviations at the prior's centre, up to a factor.
        weight: That of the prior, in tasks.
    """
    goal = whiten(root, target.diag())
    goal = goal @ goal.T
    goal = goal * len(goal) / goal.trace()
    values, vectors = torch.linalg.eigh((seen + seen.T) / 2)
    half = vectors * (values.clamp_min(0) + weight).rsqrt() @ vectors.T
    return root @ cholesky(half @ (outer + weight * goal) @ half, 1e-9)
