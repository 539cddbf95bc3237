"""The linear mixed model in which the labels of wide rows are valued."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.mixed_model import MixedModelPosterior
from torch_lifelong.learners.wide.explanation import member_weights
from torch_lifelong.learners.wide.members import Fitted

LEAST_SHARE = 0.1  # of a task's slopes that is shared, and that is its own
LEVEL_VARIANCE = 1.0  # of an intercept, over the noise


def mixed_model(
    fitted: Fitted, x: Tensor, curvature: Tensor, kept: Sequence[Tensor | None]
) -> MixedModelPosterior:
    """Return a model of the frame's design, whose slopes have the ridge's prior.

    Args:
        fitted: The slopes are as much shared as its weights say.
        x: The unlabelled rows.
        curvature: Of the loss of each of them.
        kept: The labelled rows of each task, if it has any.
    """
    frame = fitted.parts.frame
    design = frame.design(x)
    blocks = [design[:0] if rows is None else frame.design(rows) for rows in kept]
    n_rows = x.new_tensor([len(block) for block in blocks])
    blocks = [torch.linalg.qr(b, "r").R if len(b) > b.shape[1] else b for b in blocks]
    own = sum(share for name, share in member_weights(fitted).items() if name.endswith("ridge"))
    own = min(max(own, LEAST_SHARE), 1 - LEAST_SHARE)
    noise = fitted.blend.variance * frame.target_scale.square()
    variances = pad(torch.ones_like(frame.centre) / fitted.parts.penalties.ridge, (1, 0))
    variances[0] = LEVEL_VARIANCE
    prior = (noise * variances).diag()
    return MixedModelPosterior(
        design,
        curvature / curvature.mean(),
        torch.cat(blocks),
        [len(block) for block in blocks],
        n_rows,
        noise.expand(len(kept)),
        (1 - own) * prior[None],
        torch.ones_like(n_rows)[:, None],
        own * prior,
    )
