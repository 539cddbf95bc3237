"""A variance factor for each task, under a heavy-tailed prior that is learned from all tasks.

The prior is a mixture of scaled inverse chi-squares, so the posterior is in closed form. Its
components either lie at 1, more or less tightly, or at a power of ten far from it.
"""

import math

from torch import Tensor

_POWERS = [power for power in range(-8, 9) if power]
_DOF = (400.0, 30.0, 8.0, 2.5, *[2.5] * len(_POWERS))
_CENTRES = (1.0, 1.0, 1.0, 1.0, *(10.0**power for power in _POWERS))
_SUMS = [dof * centre for dof, centre in zip(_DOF, _CENTRES, strict=True)]
_CONSTANTS = [
    dof / 2 * math.log(total) - math.lgamma(dof / 2) for dof, total in zip(_DOF, _SUMS, strict=True)
]
_COMPONENTS = (_DOF, _SUMS, _CONSTANTS)
# What is believed of the components' shares, as a number of tasks.
_COUNTS = (1.0, 1.0, 0.5, 0.2, *(0.01 / abs(power) for power in _POWERS))


def initial_shares(like: Tensor) -> Tensor:
    """Return the components' shares before any task."""
    counts = like.new_tensor(_COUNTS)
    return counts / counts.sum()


class Evidence:
    """What sums of squares ``(2, T)`` with these degrees of freedom say of each component."""

    def __init__(self, squares: Tensor, dof: Tensor) -> None:
        prior, sums, constant = squares.new_tensor(_COMPONENTS)
        total, logs = prior + dof[..., None], (sums + squares[..., None]).log()
        self.log_likelihood = constant + (total / 2).lgamma() - total / 2 * logs
        self.log_factors, self.is_informed = logs - total.log(), dof > 0

    def factors(self, shares: Tensor) -> Tensor:
        """Return ``(2, 1)``: the geometric mean of what the components make of each task."""
        chances = (self.log_likelihood + shares.log()[:, None]).softmax(-1)
        return ((chances * self.log_factors).sum(-1) * self.is_informed).exp()[..., None]

    def shares(self, shares: Tensor) -> Tensor:
        """Improve the shares ``(2, components)`` by a few steps of EM."""
        likelihood, counts = self.log_likelihood.softmax(-1), shares.new_tensor(_COUNTS)
        for _ in range(5):
            totals = likelihood @ shares[..., None]
            shares = shares * (likelihood.mT @ totals.reciprocal())[..., 0] + counts
            shares = shares / shares.sum(-1, keepdim=True)
        return shares
