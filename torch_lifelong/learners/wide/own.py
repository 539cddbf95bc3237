"""The member that shares nothing: a ridge regression on each task's own rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_lifelong.core.state.records import Slot
from torch_lifelong.learners.wide.frame import Frame
from torch_lifelong.learners.wide.support import Heads, Ridge, Support, scores_of

# Penalties are relative to a row's squared norm. They are tried from the first one outward.
FIRST_PENALTY, PENALTY_STEP, MOST_STEPS = 0.5, 4.0, 8
# The number of held-out rows' worth of error that a step away from the first penalty must save.
STEP_COST = 1.0


class Penalties(NamedTuple):
    """The penalty of each head. The last two are used only if there is a table beside a network."""

    ridge: Tensor
    network: Tensor
    columns: Tensor


class OwnRidge(nn.Module):
    """Fits a task's targets, or the indicators of its classes, with a free intercept.

    If a table's columns stand beside a network's features, it also fits each of the two alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.state = Slot(Penalties)

    def fit(self, frame: Frame, batches: Sequence[Support]) -> Penalties:
        """Choose each head's penalty by the error on the held-out rows of some tasks."""
        ridges = [_ridges(frame, support) for support in batches]

        def best(head: str) -> Tensor:
            def scores(penalty: Tensor) -> list[Tensor]:
                return [
                    scores_of(support.design, _deviations(by_head[head], support, penalty))
                    for support, by_head in zip(batches, ridges, strict=True)
                ]

            return best_penalty(scores, batches)

        penalties = [best(head) for head in ridges[0]]
        return Penalties(*(penalties if len(penalties) > 1 else 3 * penalties))

    def forward(self, penalties: Penalties, frame: Frame, support: Support) -> Heads:
        """Return the weights of what each head adds to the mean of the task's targets."""
        pairs = zip(_ridges(frame, support).items(), penalties, strict=False)
        return {head: _deviations(ridge, support, penalty) for (head, ridge), penalty in pairs}


def best_penalty(scores: Callable[[Tensor], list[Tensor]], batches: Sequence[Support]) -> Tensor:
    """Step away from ``FIRST_PENALTY`` while that lowers the squared error on held-out rows.

    Args:
        scores: Gives each batch's deviations from the mean target under a penalty.
        batches: Their tasks count alike, whatever the scale of their targets.
    """
    has_classes, like = batches[0].likelihood.has_classes, batches[0].design
    wanted, weights = [], []
    for support in batches:
        held_out = support.held_out[..., None].to(like)
        deviations = (support.targets[:, None] - support.means[:, :-1]) * held_out
        squares = deviations.square().sum((1, 2, 3), True) / held_out.sum((1, 2, 3), True)
        weights.append(held_out * squares.nan_to_num(1).clamp_min(1).rsqrt())
        wanted.append((deviations * weights[-1]).flatten())
    targets, n_rows = torch.cat(wanted), sum(support.held_out.sum() for support in batches)

    def loss(step: int) -> float:
        parts = zip(
            scores(like.new_tensor(FIRST_PENALTY * PENALTY_STEP**step)), weights, strict=True
        )
        fitted = torch.cat([(values[:, :-1] * weight).flatten() for values, weight in parts])
        if has_classes:  # whose scores are given a temperature afterwards
            fitted = fitted * (fitted @ targets).clamp_min(0) / (fitted @ fitted + 1e-300)
        return (
            float(n_rows * ((targets - fitted).square().sum() + 1e-300).log()) + STEP_COST * step**2
        )

    best, least = 0, loss(0)
    for direction in (1, -1):
        while abs(best) < MOST_STEPS and (trial := loss(best + direction)) < least:
            best, least = best + direction, trial
        if best:
            break
    return like.new_tensor(FIRST_PENALTY * PENALTY_STEP**best)


def _ridges(frame: Frame, support: Support) -> dict[str, Ridge]:
    ridges = {"ridge": support.ridge}
    if frame.in_table.any():
        for head, used in (("network ridge", 1 - frame.in_table), ("table ridge", frame.in_table)):
            ridges[head] = Ridge(support.design * pad(used, (1, 0), value=1.0), support.fitted)
    return ridges


def _deviations(ridge: Ridge, support: Support, penalty: Tensor) -> Tensor:
    return ridge.solve(support.targets[:, None] - support.means, penalty)
