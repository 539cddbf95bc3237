"""The ensemble with every task's posterior solved in advance, for serving and export."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map, tree_map_only

from torch_lifelong.core.predictor import Asked
from torch_lifelong.learners.auto import solving
from torch_lifelong.learners.auto.classes import Fitted
from torch_lifelong.learners.auto.rows import TaskRows


class SolvedTasks:
    """The tasks' posteriors. They take about as much memory as the tasks' design matrices."""

    def __init__(self, ensemble: Fitted, tasks: Sequence[TaskRows]) -> None:
        by_task = {
            task: solved.select([place])
            for indices, solved in (solving.solve(ensemble, tasks) if tasks else ())
            for place, task in enumerate(indices)
        }
        ordered: list[Any] = [by_task[task] for task in range(len(tasks))]
        self.ensemble, self.posteriors = tree_map_only(
            Tensor, Tensor.cpu, (ensemble, [*ordered, None])
        )

    def row(self, task: int, x: np.ndarray, asked: Asked) -> np.ndarray:
        """Return one row's mean with what is asked, or each class's probability."""
        with torch.inference_mode():
            row = torch.from_numpy(x[None, None])
            return self.ensemble.predict(row, self.posteriors[task], asked).numpy().reshape(-1)

    def program(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that looks up each row's posterior, and predicts a batch of one."""
        ensemble, n_known = self.ensemble, len(self.posteriors) - 1
        table = tree_map(_joined, *self.posteriors[:-1]) if n_known else None

        def predict(tasks: Tensor, x: Tensor) -> Tensor:
            new = ensemble.predict(x[None], None, Asked())[0]
            if table is None:
                return new
            known = tasks.clamp_max(n_known - 1)
            solved = tree_map(lambda part: part[known], table)
            means = ensemble.predict(x[:, None], solved, Asked())[:, 0]
            return means.where((tasks < n_known).view(-1, *[1] * (new.ndim - 1)), new)

        return predict


def _joined(*parts: Tensor) -> Tensor:
    """Concatenate one tensor of all tasks' posteriors, padding lower ranks with zeros."""
    rank = max(part.shape[1] for part in parts)
    return torch.cat([pad(p, (0, 0, 0, rank - p.shape[1])) if p.ndim == 3 else p for p in parts])
