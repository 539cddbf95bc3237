"""A variance factor for each task, under a heavy-tailed prior that is learned from all tasks.

The prior is a mixture of scaled inverse chi-squares, so the posterior is in closed form. Its
components either lie at 1, more or less tightly, or at a power of ten far from it.
"""

import math

import torch
from torch import Tensor

EM_STEPS = 20  # The steps in the components' shares, for each round of a fit.
_POWERS = [power for power in range(-8, 9) if power]
_DOF = (400.0, 30.0, 8.0, 2.5, *[2.5] * len(_POWERS))  # each component's degrees of freedom
_CENTRES = (1.0, 1.0, 1.0, 1.0, *(10.0**power for power in _POWERS))  # each component's scale
_SUMS = [dof * centre for dof, centre in zip(_DOF, _CENTRES, strict=True)]  # as sums of squares
_LOG_NORMALISERS = [
    dof / 2 * math.log(total) - math.lgamma(dof / 2) for dof, total in zip(_DOF, _SUMS, strict=True)
]
# The prior on the components' shares of the mixture, as pseudo-counts of tasks.
_COUNTS = (1.0, 1.0, 0.5, 0.2, *(0.01 / abs(power) for power in _POWERS))


def initial_shares(like: Tensor) -> Tensor:
    """Return the components' shares of the mixture before any task is seen."""
    counts = like.new_tensor(_COUNTS)
    return counts / counts.sum()


class Evidence:
    """Each component's likelihood of ``T`` tasks' sums of squares and their ``dof`` ``(2, T)``."""

    def __init__(self, squares: Tensor, dof: Tensor) -> None:
        prior_dof, prior_sums, log_normalisers = squares.new_tensor([_DOF, _SUMS, _LOG_NORMALISERS])
        total_dof, logs = prior_dof + dof[..., None], (prior_sums + squares[..., None]).log()
        self.log_likelihood = log_normalisers + (total_dof / 2).lgamma() - total_dof / 2 * logs
        self.log_factors = logs - total_dof.log()
        self.is_informed, self.total_dof = dof > 0, total_dof

    def factors(self, shares: Tensor) -> Tensor:
        """Return ``(2, T, 1)``: the posterior-weighted geometric mean of the components' scales."""
        posterior = self._posterior(shares)
        return ((posterior * self.log_factors).sum(-1) * self.is_informed).exp()[..., None]

    def sensitivity(self, shares: Tensor) -> Tensor:
        """Return ``(2, T, 1)``: the share of a task's factor that one degree of freedom decides."""
        posterior = self._posterior(shares)
        return ((posterior / self.total_dof).sum(-1) * self.is_informed)[..., None]

    def shares(self, shares: Tensor) -> Tensor:
        """Improve the shares ``(2, components)`` by a few steps of EM."""
        likelihood, counts = self.log_likelihood.softmax(-1), shares.new_tensor(_COUNTS)
        shares, transposed = shares[:, None], likelihood.mT.contiguous()
        for _ in range(EM_STEPS):
            totals = torch.bmm(shares, transposed)  # The shares need not add up to 1 for a step.
            shares = counts.addcmul(shares, torch.bmm(totals.reciprocal_(), likelihood))
        return (shares / shares.sum(-1, keepdim=True))[:, 0]

    def _posterior(self, shares: Tensor) -> Tensor:
        """Return ``(2, T, components)``: the probability of each component for each task."""
        return (self.log_likelihood + shares.log()[:, None]).softmax(-1)
