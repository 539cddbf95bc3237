"""How wide rows and their targets are centred and scaled, and the rows' principal axes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.wide.relevance import explained_shares
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.units import in_common_units
from torch_lifelong.utils.random import lasting_normal

N_AXES = 192
# The variance of a table's column beside a network's features, whose variances add up to 1; and
# the most that all such columns have together.
COLUMN_VARIANCE, TABLE_VARIANCE = 0.1, 0.5
# Scaling rows to unit length suits data that spread over many more dimensions than this.
FEW_DIMENSIONS = 8.0
# An outstanding column gains this much variance for each share of the targets that it explains.
BOOST = 2.0
LARGEST = 1e12  # Scaled values are clipped here, so that their squares fit in single precision.


class Frame(NamedTuple):
    """Turns rows into the *design* ``[1, z]``, where ``z`` has a mean squared norm of about 1."""

    centre: Tensor  # (d,)
    scale: Tensor  # (d,) multiplies the centred columns
    deviations: Tensor  # (d,) the columns' standard deviations
    in_table: Tensor  # (d,) 1 for a table's column that stands beside a network's features
    softening: Tensor  # () see ``softening_for``; infinite if rows keep their lengths
    usual_norm: Tensor  # () the squared norm that all but a twentieth of the rows are within
    axes: Tensor  # (d, k) the leading principal axes of z
    variances: Tensor  # (k,) along those axes
    target_centre: Tensor  # ()
    target_scale: Tensor  # ()

    @classmethod
    def of(
        cls, x: Tensor, targets: Sequence[Tensor], likelihood: Likelihood, schema: Schema
    ) -> tuple["Frame", Tensor]:
        """Measure rows ``(n, d)`` and each task's targets. Also return ``z``, in float32."""
        n_table = len(schema.sources) if schema.extracted else 0
        in_table = pad(x.new_ones(n_table), (x.shape[1] - n_table, 0))
        moments = Moments.of(x)
        centre, scale = moments.mean[:-1], _column_scales(moments, n_table)
        target = _target_moments(targets) if likelihood.is_gaussian else x.new_tensor([0, 1])
        one = x.new_ones(())
        frame = cls(
            centre,
            scale,
            moments.variance[:-1].sqrt(),
            in_table,
            one * torch.inf,
            one,
            x[:0].T,
            x[0, :0],
            *target,
        )
        z = frame.scaled(x).float()
        if not schema.extracted:
            sizes = torch.tensor([len(y) for y in targets], device=x.device)
            task = torch.repeat_interleave(sizes, output_size=len(x))
            shares = explained_shares(z, torch.cat(list(targets)), task, likelihood)
            variances = (scale * frame.deviations).square()
            boosts = (1 + BOOST * shares / variances.clamp_min(1e-30)) / (1 + BOOST * shares.sum())
            frame, z = frame._replace(scale=scale * boosts.sqrt()), z.mul_(boosts.sqrt().float())
        if likelihood.has_classes:  # A number may well depend on the length of a row.
            some = z[:512]
            frame = frame._replace(softening=softening_for((some @ some.T).double()))
            z = frame.shortened(z)
        axes, variances = _principal_axes(z)
        usual_norm = z.square().sum(1).quantile(0.95).double().clamp_min(1)
        frame = frame._replace(usual_norm=usual_norm, axes=axes.double())
        return frame._replace(variances=variances.double()), z

    def scaled(self, x: Tensor) -> Tensor:
        """Centre and scale the columns of rows ``(..., d)``."""
        return ((x - self.centre) * self.scale).clamp(-LARGEST, LARGEST)

    def shortened(self, z: Tensor) -> Tensor:
        """Bring the network's part of scaled rows toward unit length."""
        in_table, share = self.in_table.to(z), 1 / (1 + self.softening.to(z))
        norms = z.square() @ (1 - in_table)[:, None]
        factors = (share * norms + (1 - share)).rsqrt()
        return z * (factors + (1 - factors) * in_table)

    def design(self, x: Tensor) -> Tensor:
        """Turn rows ``(..., d)`` into a design ``(..., 1 + d)``."""
        return pad(self.shortened(self.scaled(x)), (1, 0), value=1.0)


def softening_for(gram: Tensor) -> Tensor:
    """Return what to add to a squared norm of about 1 before dividing a row by its root.

    In many dimensions, a row's length says little and the cosine is the better similarity. In few,
    the length matters. The number of dimensions is the participation ratio of the spectrum.
    """
    n_dimensions = gram.trace().square() / gram.square().sum().clamp_min(1e-300)
    return FEW_DIMENSIONS / n_dimensions.clamp_min(1)


def _column_scales(moments: Moments, n_table: int) -> Tensor:
    """Return the factors that give the columns before a table's a total variance of 1."""
    n_network = moments.n_features - n_table
    scales: list[Tensor] = []
    for part in (slice(n_network), slice(n_network, -1))[: 1 + bool(n_table)]:
        fields = (pad(field[part], (0, 1)) for field in moments[1:])
        own = Moments(moments.n_rows, *fields)
        scale = (own if scales else in_common_units(own)).inverse_scale()
        n_varying, total = scale.count_nonzero(), scale.square() @ own.variance[:-1]
        wanted = (COLUMN_VARIANCE * n_varying).clamp_max(TABLE_VARIANCE) if scales else 1
        scale = scale * (wanted / total.clamp_min(1e-300)) ** 0.5
        # A column that has not varied yet may do so in a task that comes before the next fit.
        usual = scale.where(scale > 0, torch.nan).nanmedian().nan_to_num(len(scale) ** -0.5)
        scales.append(scale.where(scale > 0, usual))
    return torch.cat(scales)


def _target_moments(targets: Sequence[Tensor]) -> Tensor:
    """Return a centre and a scale that one task with wild values does not move."""
    means = torch.stack([y.mean() for y in targets])
    spreads = torch.stack([y.std(correction=0) for y in targets])
    centre = means.median()
    scale = spreads.where(spreads > 1e-12 * means.abs(), torch.nan).nanmedian()
    fallback = (means - centre).abs().mean()
    return torch.stack([centre, scale.where(scale > 0, fallback.where(fallback > 0, 1.0))])


def _principal_axes(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leading axes and their variances, by subspace iteration if ``z`` is very wide."""
    n_axes = min(N_AXES, *z.shape)
    basis = None
    if n_axes == len(z) < z.shape[1]:
        basis = torch.linalg.qr(z.T).Q
    elif z.shape[1] > 2 * N_AXES:
        basis = z.T @ z.new_tensor(lasting_normal(0, len(z), n_axes))
        basis = torch.linalg.qr(z.T @ (z @ torch.linalg.qr(basis).Q)).Q
    inside = z if basis is None else z @ basis
    variances, axes = torch.linalg.eigh((inside.T @ inside / len(z)).double())
    axes = axes[:, -n_axes:].flip(1).to(z)
    return axes if basis is None else basis @ axes, variances[-n_axes:].flip(0).clamp_min(0)
