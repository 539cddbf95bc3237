"""What ``Portfolio`` and ``PACBayes`` can prove of themselves."""

from dataclasses import dataclass

import numpy as np
import torch

from torch_lifelong.errors import InputError, require
from torch_lifelong.learners import PACBayes, Portfolio
from torch_lifelong.learners.batch.centre import confidence_terms


@dataclass(frozen=True)
class PortfolioRegret:
    """The clipped held-out loss of following a member drawn by the weights, per scored task.

    Attributes:
        members: The members' names.
        weights: ``(tasks, members)``, before each task.
        losses: ``(tasks, members)``.
        bounds: ``(tasks,)``, which the mean regret after each task cannot exceed, on any data.
    """

    members: list[str]
    weights: np.ndarray
    losses: np.ndarray
    bounds: np.ndarray

    @property
    def regrets(self) -> np.ndarray:
        """``(tasks,)``, the mean regret after each task to the member that was best by then."""
        mixture = (self.weights * self.losses).sum(1).cumsum()
        return (mixture - self.losses.cumsum(0).min(1)) / np.arange(1, len(mixture) + 1)

    @property
    def best(self) -> str:
        """The member with the least loss."""
        return self.members[self.losses.sum(0).argmin()]


def portfolio_regret(learner: Portfolio) -> PortfolioRegret:
    """Return a portfolio's regret to its best member, and the bound on it."""
    if not learner.rounds:
        raise InputError("The portfolio has scored no task yet: that takes one with two rows.")
    fields = zip(*learner.rounds.values(), strict=True)
    weights, losses, bounds = (torch.stack(field).cpu().numpy() for field in fields)
    means = bounds / np.arange(1, len(bounds) + 1)
    return PortfolioRegret(list(learner.members), weights, losses, means)


@dataclass(frozen=True)
class TransferRisk:
    """A bound on the mean of ``min(error^2, 1)`` on a new task, for weights drawn about its fit.

    Attributes:
        bound: It holds with probability ``1 - delta`` if tasks, and the rows of each, are drawn
            independently. ``None`` if there are ``failures``.
        training_risk: The mean squared training error of the drawn weights.
        failures: The assumptions that do not hold.
    """

    bound: float | None
    training_risk: float | None
    delta: float
    failures: list[str]

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no less than the largest loss."""
        return self.bound is not None and self.bound >= 1


def transfer_risk(
    learner: PACBayes, delta: float = 0.05, *, scaled: bool = False, selected: bool = False
) -> TransferRisk:
    """Return Pentina and Lampert's bound, or the assumptions that fail.

    Args:
        learner: It must have been consolidated.
        delta: The chance that the bound is wrong.
        scaled: Whether the features were standardised on these same rows, as ``Model`` does.
        selected: Whether the tasks were picked from a pool by their data.
    """
    require(0 < delta < 1, "delta", delta, "between 0 and 1")
    if not learner.is_fitted:
        raise InputError("The bound is of a fitted learner: call consolidate() first.")
    broken = {
        "it is computed for regression, not for labels": not learner.likelihood.is_gaussian,
        "the subspace is a point estimate, while the bound is of a distribution over priors "
        "(learner.prior=centre)": learner.prior != "centre",
        "the prior must be fixed before the data, but its units come from the data "
        "(learner.standardize=false data.scale=false)": learner.standardize or scaled,
        "the tasks must be a random sample, but a curriculum picked them": selected,
    }
    if failures := [cause for cause, fails in broken.items() if fails]:
        return TransferRisk(None, None, delta, failures)
    parts = learner.bound_parts()
    n_rows = torch.stack([task.n_rows for task in learner.tasks.values()])
    bound = parts.bound + confidence_terms(n_rows, delta)
    return TransferRisk(float(bound), float(parts.risk), delta, [])
