"""What EWA-LL asks of its candidates, be they a bank's members or sampled dictionaries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_lifelong.core.state.records import Slot
from torch_lifelong.heads import Head, OnlineRidge
from torch_lifelong.heads.base import Lanes
from torch_lifelong.numerics.hedge import adaptive_rate, mixability_gap


class Weights(NamedTuple):
    """The posterior over the candidates."""

    log_weights: Tensor  # (candidates,) normalised
    totals: Tensor  # (candidates,) each task's mean loss, summed
    rate: Tensor  # ()
    gap: Tensor  # () the summed mixability gap

    @classmethod
    def uniform(cls, losses: Tensor) -> "Weights":
        """Return the prior over the candidates that have the ``losses`` ``(candidates,)``."""
        log_weights = torch.full_like(losses, -math.log(len(losses)))
        zero = losses.new_zeros(())
        return cls(log_weights, totals=torch.zeros_like(losses), rate=zero, gap=zero)

    def after(self, losses: Tensor, rate: float | None, complexity: float) -> "Weights":
        """Add a round's losses, at a fixed ``rate`` or else the adaptive one."""
        gap = self.gap + mixability_gap(self.log_weights, losses, self.rate)
        totals = self.totals + losses
        new = adaptive_rate(gap, complexity, totals) if rate is None else gap.new_tensor(rate)
        # Candidates that were drawn at the old rate are reweighted to the new one.
        change = self.rate * (self.totals - self.totals.min()) - new * (totals - totals.min())
        return Weights((self.log_weights + change).log_softmax(0), totals, new, gap)


class Trial(NamedTuple):
    """Every candidate's pass over a task's new rows."""

    scores: Tensor  # (candidates, n)
    losses: Tensor  # (candidates, n)
    score: Callable[[Tensor], Tensor]  # from rows (m, d) to (candidates, m), after the last row
    reach: Tensor  # the largest score, before any clipping
    memory: Any  # what the ensemble will keep of the task


class Ensemble(nn.Module, ABC):
    """Weighted candidate representations, and what they remember of each task."""

    def __init__(self, batch: bool) -> None:
        super().__init__()
        self.batch = batch
        self.weights = Slot(Weights)

    def posterior(self, losses: Tensor) -> Weights:
        """Return the present weights, or the prior for a first task with these ``losses``."""
        return self.weights.peek() or Weights.uniform(losses)

    @abstractmethod
    def complexity(self, n_features: int) -> float:
        """Return the log size of the family, which sets the learning rate."""

    @abstractmethod
    def attempt(self, head: Head, name: str, x: Tensor, y: Tensor) -> Trial:
        """Run the head under every candidate, going on from the task's earlier rows."""

    def settle(self, trial: Trial, settled: Trial) -> Trial:
        """Keep a trial's online results, but what was learned from the same rows rescaled."""
        return trial._replace(score=settled.score, memory=settled.memory)

    @abstractmethod
    def absorb(self, head: Head, name: str, memory: Any, rate: float | None, turn: int) -> None:
        """Reweight by the change in a task's mean loss, and keep its memory."""

    @abstractmethod
    def scorer(self, head: Head, name: str) -> Callable[[Tensor], Tensor]:
        """Return a known task's scores ``(candidates, m)`` as a function of rows."""

    @abstractmethod
    def identify(self, index: int, x: Tensor) -> Tensor:
        """Return what ``features`` needs to rebuild a present candidate later."""

    @abstractmethod
    def features(self, identity: Tensor, x: Tensor) -> Tensor:
        """Return ``(n, k)`` under a candidate that ``identify`` gave."""


def batch_losses(head: Head, z: Tensor, lanes: Lanes) -> Tensor:
    """Return EWA-TL's loss ``(candidates, tasks)``: training risk plus a generalisation bound.

    The bound is Vapnik's at 95%, for ``k + 1`` dimensions and losses of size 1. It is a penalty
    on wide members of a bank, and nothing is certified by it.
    """
    assert isinstance(head, OnlineRidge)
    n_rows, dimension = 1 / lanes.share[0], z.shape[1] + 1
    sauer = dimension * (2 * math.e * n_rows / dimension).log()
    growth = torch.where(2 * n_rows > dimension, sauer, 2 * n_rows)
    return head.training_risk(z, lanes) + 2 * (2 * (growth + math.log(4 / 0.05)) / n_rows).sqrt()
