"""The mixed model by which curricula value labels for the default learner: its simplest member."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_lifelong.core.mixed_model import Candidates, MixedModelPosterior
from torch_lifelong.learners.auto.ensemble import Ensemble
from torch_lifelong.learners.auto.links import LINKS, TWEEDIE
from torch_lifelong.learners.auto.rows import TaskRows

LEVEL_RATIO = 100.0  # The shared level's prior variance, over that of a task's level and noise.
SLOPES_RATIO = 4.0  # The factor on a task's slope variances in the prior of the shared slopes.
CHUNK_ROWS = 4096  # The number of rows for which the whole basis is in memory at a time.


def beliefs_of(
    ensemble: Ensemble, candidates: Candidates, kept: Sequence[TaskRows | None], means: Tensor
) -> MixedModelPosterior:
    """Return the first member's linear terms and parents as a mixed model, on the member's link.

    ``means`` are the ensemble's predictions for the unlabelled rows, and then for the kept ones.
    """
    member = next(iter(ensemble.members.values()))  # which is ALONE only if there is no other
    schema, basis, parts = ensemble.schema, ensemble.basis, ensemble.basis.parts()
    x = torch.cat([candidates.x, *(rows.x for rows in kept if rows)])
    columns = [0, *parts.linear, *parts.parents]
    chunks = []
    for chunk in x[None].split(CHUNK_ROWS, 1):
        parents, times = schema.column("parent", chunk, 0), schema.column("time", chunk, 0)
        chunks.append(basis(chunk, parents, times, basis.no_knots[None])[0][:, columns])
    design = torch.cat(chunks)
    # Match the member's columns of P and of Z to those of the design, by matrices of 0 and 1.
    lines = design.new_tensor(columns)
    in_p, in_z = (
        ((pairs[0, :, None] == lines) & (pairs[1, :, None] == 0)).to(x)
        for pairs in (member.shared, member.own)
    )
    root = member.prior.whitened(in_z.T)
    noise, size = member.typical
    head_covariance = size * root @ root.T
    squares = (member.beta.square() + member.beta_root.square().sum(1)) @ in_p
    slopes = squares[1:].sum() + SLOPES_RATIO * head_covariance.diagonal()[1:].sum()
    variances = (slopes / max(len(columns) - 1, 1)).repeat(len(columns))
    variances[0] = LEVEL_RATIO * (head_covariance[0, 0] + member.noise[0])

    if member.link is LINKS[TWEEDIE]:
        means = means / member.units[1]
    scores = means.logit() if ensemble.likelihood.has_classes else means.clamp_min(1e-9).log()
    variance = member.link.expand(scores, torch.zeros_like(scores), means)[1] @ member.noise * noise
    dispersion, scale = x.new_ones(()), x.new_ones(())
    if member.link.is_identity:  # report errors in the target's units
        scale = member.units[1].square()
        dispersion, variance = variance[0] * scale, torch.ones_like(variance)
    n = len(candidates.x)
    sizes = [len(rows.y) if rows else 0 for rows in kept]
    weights = schema.column("weight", x[n:]) / basis.mean_weight / variance[n:]
    return MixedModelPosterior(
        design[:n],
        1 / variance[:n],
        design[n:] * weights.sqrt()[:, None],
        sizes,
        x.new_tensor(sizes),
        dispersion.expand(len(kept)),
        scale * variances.diag()[None],
        x.new_ones(len(kept), 1),
        scale * head_covariance,
        dof=8.0 * len(columns),
        has_whole_rows=True,
    )
