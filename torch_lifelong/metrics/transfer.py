"""Means over tasks of scores and of differences between scores.

Each takes one entry per task, in any number of calls. A NaN is left out and counted.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class _TaskMean(Metric):
    full_state_update = False
    total: Tensor
    n_tasks: Tensor
    n_undefined: Tensor

    def __init__(self, higher_score_is_better: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sign = 1 if higher_score_is_better else -1
        for name in ("total", "n_tasks", "n_undefined"):
            zero = torch.zeros((), dtype=torch.float64, device="cpu")
            self.add_state(name, zero, dist_reduce_fx="sum", persistent=True)

    def compute(self) -> Tensor:
        """Return the mean, which is NaN if no task had a value."""
        return self.total / self.n_tasks

    def _add(self, values: Tensor) -> None:
        self.total += values.nansum()
        self.n_tasks += (~values.isnan()).sum()
        self.n_undefined += values.isnan().sum()


class ScoreOnArrival(_TaskMean):
    """The mean score of tasks when they had just been solved."""

    def update(self, arrival: Tensor) -> None:
        """Add scores ``(tasks,)``."""
        self._add(arrival)


class FinalScore(_TaskMean):
    """The mean score of tasks after the last one was learned."""

    def update(self, final: Tensor) -> None:
        """Add scores ``(tasks,)``."""
        self._add(final)


class ForwardTransfer(_TaskMean):
    """How much better tasks did on arrival than when learned alone. Positive is good.

    >>> ForwardTransfer(higher_score_is_better=False)(torch.tensor([2.0]), torch.tensor([3.0]))
    tensor(1., dtype=torch.float64)
    """

    higher_is_better = True

    def update(self, arrival: Tensor, alone: Tensor) -> None:
        """Add scores ``(tasks,)``."""
        self._add(self.sign * (arrival - alone))


class BackwardTransfer(_TaskMean):
    """How much tasks improved between their arrival and the end. Positive is good."""

    higher_is_better = True

    def update(self, arrival: Tensor, final: Tensor) -> None:
        """Add scores ``(tasks,)``."""
        self._add(self.sign * (final - arrival))


class Forgetting(_TaskMean):
    """How far tasks ended below the best score that they ever had. Zero is best."""

    higher_is_better = False

    def update(self, history: Tensor, final: Tensor) -> None:
        """Add earlier scores ``(times, tasks)``, NaN where not taken, and final ones."""
        drops = (self.sign * (history - final)).nan_to_num(0.0).amax(0).clamp_min(0)
        self._add(drops.masked_fill(final.isnan(), torch.nan))
