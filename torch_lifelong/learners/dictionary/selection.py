"""The beliefs by which ELLA values labels: its model, with each task's code held fixed."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.mixed_model import MixedModelPosterior
from torch_lifelong.learners.dictionary.coding import Units
from torch_lifelong.learners.dictionary.shared_basis import SharedBasis
from torch_lifelong.numerics.summary import Summary

# The variance of a task's intercept, which is its own, over the noise.
FREE = 1e4
# The share of what codes leave that is taken for noise, until tasks have more rows than features.
NOISE_SHARE = 0.1


def with_basis(
    rows: tuple[Tensor, Tensor, Tensor, list[int], Tensor], shared: SharedBasis, labelled: Summary
) -> MixedModelPosterior:
    """Return beliefs in which the shared vectors are the basis's columns, and one yet to be found.

    A new task loads on that one by what its code leaves unexplained, so that a task of a kind
    that has not been seen is worth much, and a second one less.

    Args:
        rows: The first fields of the beliefs.
        shared: The basis on which the tasks are coded.
        labelled: The stacked summaries of each task's labelled rows, which may be none.
    """
    basis, units, n_coded = shared.basis, shared.units, labelled.n_rows
    design, response = (part[:, 1:] for part in shared.moments.standardise(labelled))
    if shared.likelihood.is_gaussian:
        # Go by what each task's own fit leaves, as ELLA's noise also holds what its basis lacks.
        n_features = shared.moments.n_features
        dof = (n_coded - n_features - 1).clamp_min(0).sum()
        unfitted = response[:, n_features:].square().sum() + 2 * NOISE_SHARE * units.noise
        share = min(float(unfitted / (dof + 2)) / units.noise, 1)
        units = Units(share * units.noise, share * units.slopes)
    coder = shared.penalties.coder(design[..., 1:], response, units)
    penalty = shared.penalties.on_basis(shared.products, shared.n_tasks + 1, units).diagonal()
    codes, noise = coder.codes(basis), units.noise

    is_learned, is_coded = rows[4] > 0, n_coded > 1
    used = 1 + codes[:, 1:].count_nonzero((1, 2)) / codes.shape[2]
    squares = coder.residual(basis, codes).square().sum(1).mean(1)
    excess = (squares / (n_coded - used).clamp_min(1) - noise).clamp_min(0)
    unexplained = excess * (n_coded - 1) / coder.factor.square().sum((1, 2)).clamp_min(1e-300)
    loadings = codes[..., 0] if codes.shape[2] == 1 else codes.square().mean(2).sqrt()
    # A task that shows no labels is taken for an average one.
    shares = is_coded.to(basis) / is_coded.sum().clamp_min(1)
    mean, typical = shares @ loadings, shares @ unexplained + 0.1 * noise / max(len(basis), 1)
    novel = unexplained.where(is_coded, typical).sqrt() * ~is_learned

    slopes = pad(torch.ones_like(basis[:, 0]), (1, 0)).diag()
    own = typical * slopes
    own[0, 0] = FREE * noise
    return MixedModelPosterior(
        *rows,
        torch.full_like(novel, noise),
        pad(noise / penalty, (0, 1), value=1.0)[:, None, None] * slopes,
        torch.cat([loadings.where(is_coded[:, None], mean), novel[:, None]], 1),
        own,
        codes.shape[2],
    )
