"""How the two Gaussian learners score candidate tasks."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.posterior import Prior
from torch_lifelong.learners.selection import Probes
from torch_lifelong.numerics.coding import Coder
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.information import basis_gain, given, half_logdet
from torch_lifelong.numerics.population import marginalise


def prior_misfit(priors: list[Prior], probes: Probes) -> Tensor:
    """Return each probe's squared Mahalanobis distance from its prior, per row."""
    design, response = probes.placed(priors[0].frame)
    means = torch.stack([_widened(prior.mean, response.shape[-1]) for prior in priors])
    spreads = torch.stack([prior.spread + prior.doubt for prior in priors])
    errors = marginalise(design, response - design @ means, spreads).response
    return errors.square().sum((1, 2)) / (priors[0].noise * probes.summaries.n_rows)


def mean_gain(priors: list[Prior], probes: Probes, targets: Probes | None) -> Tensor:
    """Return what each probe tells of the prior's mean, or of the targets' weights."""
    frame, spread = priors[0].frame, priors[0].spread
    rows = marginalise(*probes.placed(frame), spread).design
    doubts = torch.stack([prior.doubt for prior in priors])
    gain = half_logdet(rows @ doubts @ rows.mT)
    if targets is not None:
        left = torch.zeros_like(gain)
        for target in marginalise(*targets.placed(frame), spread).design:
            # A target's weights are this view of the mean, plus a deviation of its own.
            view = (
                torch.eye(len(spread), dtype=spread.dtype, device=spread.device)
                - spread @ target.T @ target
            )
            shared = all(prior is priors[0] for prior in priors)
            rest = torch.stack(
                [given(doubt, view, view @ spread) for doubt in doubts[: 1 if shared else None]]
            )
            left += half_logdet(rows @ rest @ rows.mT)
        gain = len(targets.classes) * gain - left
    return gain * probes.columns.sum(1)


class BasisJudge(NamedTuple):
    """ELLA's basis and penalties, for features standardised by ``frame``."""

    frame: Frame
    basis: Tensor
    sparsity: float
    ridge: float
    with_mean: bool

    def coded(self, probes: Probes) -> tuple[Coder, Tensor]:
        """Return the probes' losses, and their codes ``(candidates, 1 + k, columns)``."""
        design, response = probes.placed(self.frame)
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
        identity = torch.eye(self.frame.width, dtype=gain.dtype, device=gain.device)
        views = [torch.kron(code.T.contiguous(), identity) for code in self.coded(targets)[1]]
        rests = (basis_gain(given(covariance, view), coder.factor, codes.mT) for view in views)
        return torch.stack([gain - rest for rest in rests]).sum(0)


def _widened(mean: Tensor, columns: int) -> Tensor:
    return torch.nn.functional.pad(mean, (0, columns - mean.shape[1]))
