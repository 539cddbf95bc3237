"""The penalties that ELLA and GO-MTL share, relative to the data's noise and spread."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.errors import require_positive
from torch_lifelong.learners.dictionary.coding import Coder
from torch_lifelong.numerics.logistic import LOGIT_VARIANCE
from torch_lifelong.numerics.moments import TINY


class Units(NamedTuple):
    """What turns a penalty on the log likelihood into one on the squared error.

    These are plain numbers, as arithmetic on single tensors would take much of a small step.
    """

    noise: float
    slopes: float  # the penalty on slopes that would explain all of the target

    @classmethod
    def of(cls, n_features: int, variance: Tensor | None, residuals: Tensor) -> "Units":
        """Take the target's variance (``None`` for logits) and ``(squares, dof)`` left over."""
        n_features = max(n_features, 1)
        if variance is None:
            return cls(1.0, n_features / LOGIT_VARIANCE)
        (squares, dof), total = residuals.tolist(), float(variance) + TINY
        share = min(max((squares / total + 0.01) / (dof + 0.02), 1e-8), 1)
        return cls(share * total, share * n_features)


class Penalties:
    """``sparsity |s|_1 + ridge |L s|^2 / 2 + basis |L|^2 / 2``, for each task."""

    def __init__(self, sparsity: float, ridge: float, basis: float) -> None:
        require_positive("sparsity", sparsity, or_zero=True)
        require_positive("ridge", ridge)
        require_positive("basis_penalty", basis)
        self.sparsity, self.ridge, self.basis = sparsity, ridge, basis

    def coder(self, factor: Tensor, response: Tensor, units: Units) -> Coder:
        """Return the loss of the codes of one task, or of a batch."""
        return Coder(factor, response, self.sparsity * units.noise, self.ridge * units.slopes)

    def on_basis(self, products: Tensor, n_tasks: int, units: Units) -> Tensor:
        """Return the penalty ``(1 + k, 1 + k)`` on the mean and components, given ``sum s s'``."""
        penalty = pad(products[1:, 1:] * (self.ridge * units.slopes), (1, 0, 1, 0))
        diagonal = [1.0] + [self.basis * n_tasks] * (len(penalty) - 1)
        penalty.diagonal().add_(penalty.new_tensor(diagonal), alpha=units.slopes)
        return penalty
