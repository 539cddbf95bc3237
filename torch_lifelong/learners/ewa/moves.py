"""Metropolis-Hastings moves on dictionaries, which leave ``exp(-rate * total loss)`` as it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torch_lifelong.representations.dictionary import tangent
from torch_lifelong.utils.random import RandomStream


class Point(NamedTuple):
    """Dictionaries, with their total losses and the slope of those along the spheres."""

    atoms: Tensor  # (candidates, d, k)
    totals: Tensor  # (candidates,)
    slopes: Tensor  # like atoms; zero if the head gives none

    def where(self, accepted: Tensor, other: "Point") -> "Point":
        """Take the other point's candidates where ``accepted``."""
        mask = accepted[:, None, None]
        return Point(
            torch.where(mask, other.atoms, self.atoms),
            torch.where(accepted, other.totals, self.totals),
            torch.where(mask, other.slopes, self.slopes),
        )


Evaluate = Callable[[Tensor], Point]


def random_walk(
    point: Point, evaluate: Evaluate, rate: Tensor, width: Tensor, draws: RandomStream
) -> Point:
    """Take the paper's step: add Gaussian noise, and put each atom back on its sphere."""
    proposal = evaluate(normalize(point.atoms + width * draws.normal(*point.atoms.shape), dim=-2))
    odds = rate * (point.totals - proposal.totals)
    return point.where(draws.uniform(len(odds)).log() < odds, proposal)


def langevin(
    point: Point, evaluate: Evaluate, rate: Tensor, width: Tensor, draws: RandomStream
) -> tuple[Point, Tensor]:
    """Step downhill with noise in the tangent plane; return the result and which were accepted.

    The way back is the tangent at the proposal that normalises to the old atom. Both ways have
    the same Jacobian, so only their Gaussian densities enter the odds.
    """

    def drift(at: Point) -> Tensor:
        # Limited, or a candidate far from the mode would overshoot and never be accepted.
        step = -(width**2) / 2 * rate * at.slopes
        limit = 3 * width * math.sqrt(max(at.atoms.shape[1:].numel(), 1))
        return step * (limit / step.norm(dim=(1, 2), keepdim=True).clamp_min(limit))

    noise = width * tangent(point.atoms, draws.normal(*point.atoms.shape))
    proposal = evaluate(normalize(point.atoms + drift(point) + noise, dim=-2))
    cosines = (point.atoms * proposal.atoms).sum(-2, keepdim=True)
    back = point.atoms / cosines - proposal.atoms - drift(proposal)
    odds = rate * (point.totals - proposal.totals)
    odds = odds + (noise.square() - back.square()).sum((1, 2)) / (2 * width**2)
    accepted = draws.uniform(len(odds)).log() < odds
    return point.where(accepted, proposal), accepted
