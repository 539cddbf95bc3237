"""Exponential weights on the heads, from their losses on rows that they have not seen."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Head(NamedTuple):
    """What is believed of a head before any row is held out."""

    member: str
    temperature: float  # that turns its scores into logits, if it is used alone
    for_classes: float  # its prior weight
    for_numbers: float
    is_own: bool = False  # whether it uses only the task's own rows


HEADS = {
    "task frequency": Head("frequencies", 1, 0.8, 0, is_own=True),
    "label frequency": Head("frequencies", 1, 0.2, 0),
    "ridge": Head("ridge", 12, 0.15, 0.4, is_own=True),
    "network ridge": Head("ridge", 12, 0.05, 0.1, is_own=True),
    "table ridge": Head("ridge", 12, 0.05, 0.1, is_own=True),
    "metric": Head("metric", 20, 0.4, 0),
    "like classes": Head("borrowing", 20, 0.2, 0),
    "same label": Head("borrowing", 20, 0.5, 0),
    "shared model": Head("shared", 6, 0.3, 0.6),
    "pooled model": Head("shared", 6, 0.3, 0.6),
    "factors": Head("shared", 6, 0.1, 0.2),
    "clusters": Head("shared", 6, 0.1, 0.2),
}
# The heads that can say something of a task that has no rows.
FOR_NEW_TASKS = (
    "task frequency",
    "label frequency",
    "same label",
    *(name for name, head in HEADS.items() if head.member == "shared"),
)
# The inverse of the learning rate: the loss, in nats, that lowers a weight by a factor of e.
PRIOR_STRENGTH = 3.0
NEWTON_STEPS = 30
ABSENT = -1e4  # The logit of a class that only pads a task's classes.


class HeldOut(NamedTuple):
    """Rows, with the scores that each head gave them without having seen them."""

    scores: Tensor  # (n, columns, heads)
    offsets: Tensor  # (n, columns) added to the blend: a task's mean, or ABSENT
    y: Tensor  # (n,)
    task: Tensor  # (n,)

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        """Concatenate rows, padding those that have fewer classes."""
        width = max(part.offsets.shape[1] for part in parts)
        scores = [pad(part.scores, (0, 0, 0, width - part.scores.shape[1])) for part in parts]
        offsets = [pad(p.offsets, (0, width - p.offsets.shape[1]), value=ABSENT) for p in parts]
        y, task = [part.y for part in parts], [part.task for part in parts]
        return cls(*map(torch.cat, (scores, offsets, y, task)))

    def losses(self, weights: Tensor) -> Tensor:
        """Return ``(n,)``: the log loss of a blend, or its squared error."""
        blend = self.scores @ weights + self.offsets
        if self.y.is_floating_point():
            return (blend[:, 0] - self.y).square()
        return -blend.log_softmax(1).gather(1, self.y[:, None])[:, 0]


def exponential_weights(rows: HeldOut, prior: Tensor, precisions: Tensor | None = None) -> Tensor:
    """Return the weights ``w = prior * exp(-gradient of the loss at w / PRIOR_STRENGTH)``.

    They minimise the loss of the blended scores plus a multiple of the relative entropy to the
    prior. They need not add up to 1, so they also calibrate the blend.

    Args:
        rows: There may be none.
        prior: ``(heads,)``. A head with a prior of 0 is left out.
        precisions: ``(n,)``, of each row's error if the targets are numbers.
    """
    used = prior > 0
    rows, start = rows._replace(scores=rows.scores[..., used]), prior[used]

    def objective(weights: Tensor) -> Tensor:
        losses = rows.losses(weights)
        loss = losses.sum() if precisions is None else losses @ precisions / 2
        return loss + PRIOR_STRENGTH * (weights * (weights / start).log() - weights).sum()

    weights, value = start, objective(start)
    for _ in range(NEWTON_STEPS if len(rows.y) else 0):
        gradient, hessian = _derivatives(rows, weights, precisions)
        gradient = gradient + PRIOR_STRENGTH * (weights / start).log()
        step = torch.linalg.solve(hessian + (PRIOR_STRENGTH / weights).diag(), gradient)
        for _ in range(20):
            # A weight falls by a factor, so that it stays positive.
            trial = torch.where(
                step > 0, weights * (-step / weights).clamp_min(-4).exp(), weights - step
            )
            if (new_value := objective(trial)) < value:
                break
            step = step / 2
        else:
            break
        weights, gain, value = trial, value - new_value, new_value
        if gain < 1e-3:
            break
    return torch.zeros_like(prior).masked_scatter(used, weights)


def _derivatives(
    rows: HeldOut, weights: Tensor, precisions: Tensor | None
) -> tuple[Tensor, Tensor]:
    blend = rows.scores @ weights + rows.offsets
    if precisions is not None:
        weighted = rows.scores[:, 0].T * precisions
        return weighted @ (blend[:, 0] - rows.y), weighted @ rows.scores[:, 0]
    chances = blend.softmax(1)[..., None]
    centred = rows.scores - (chances * rows.scores).sum(1, True)
    of_label = centred[torch.arange(len(blend), device=blend.device), rows.y]
    return -of_label.sum(0), (chances * centred).flatten(0, 1).T @ centred.flatten(0, 1)
