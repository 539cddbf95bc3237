"""How ELLA scores candidate tasks."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.probes import Probes
from torch_lifelong.learners.dictionary.coding import Coder
from torch_lifelong.numerics.information import basis_gain, given
from torch_lifelong.numerics.moments import Moments


class BasisJudge(NamedTuple):
    """ELLA's basis and penalties, for features standardised by ``moments``."""

    moments: Moments
    basis: Tensor
    sparsity: float
    ridge: float
    with_mean: bool

    def coded(self, probes: Probes) -> tuple[Coder, Tensor]:
        """Return the probes' losses, and their codes ``(candidates, 1 + k, columns)``."""
        design, response = probes.standardised(self.moments)
        coder = Coder(design[:, 1:, 1:], response[:, 1:], self.sparsity, self.ridge)
        return coder, coder.codes(self.basis, self.with_mean) * probes.columns[:, None]

    def misfit(self, probes: Probes) -> Tensor:
        """Return the loss that each probe's best code leaves, with its penalties, per row."""
        coder, codes = self.coded(probes)
        squares = coder.residual(self.basis, codes).square().sum((1, 2))
        squares += self.ridge * (self.basis[:, 1:] @ codes[:, 1:]).square().sum((1, 2))
        return (
            squares / 2 + self.sparsity * codes[:, 1:].abs().sum((1, 2))
        ) / probes.summaries.n_rows

    def gain(self, covariance: Tensor, probes: Probes, targets: Probes | None) -> Tensor:
        """Return the information that each probe holds on the basis, or on the targets' slopes."""
        coder, codes = self.coded(probes)
        gain = basis_gain(covariance, coder.factor, codes.mT)
        if targets is None:
            return gain
        identity = torch.eye(self.moments.n_features, dtype=gain.dtype, device=gain.device)
        views = [torch.kron(code.T.contiguous(), identity) for code in self.coded(targets)[1]]
        rests = (basis_gain(given(covariance, view), coder.factor, codes.mT) for view in views)
        return torch.stack([gain - rest for rest in rests]).sum(0)
