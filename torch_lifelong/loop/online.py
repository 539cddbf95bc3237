"""The callback that predicts rows before their labels are seen."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch import Callback, Trainer

from torch_lifelong.core.learner import Learner
from torch_lifelong.data.arrivals import Arrival
from torch_lifelong.loop.module import LifelongModule
from torch_lifelong.metrics.scoreboard import MAIN
from torch_lifelong.model.predictions import predict_prequential


class OnlinePredictions(Callback):
    """Predicts each arrival just before its first step.

    Args:
        arrivals: Their tasks, end to end, are the module's, and are learned in that order.
        baselines: Other learners by name, which a ``Scoring`` teaches.
    """

    def __init__(self, arrivals: Sequence[Arrival], baselines: Mapping[str, Learner[Any]]) -> None:
        self.arrivals, self.baselines = arrivals, baselines
        starts = accumulate((len(arrival.tasks) for arrival in arrivals), initial=0)
        self._at_step = dict(zip(starts, arrivals, strict=False))
        self._columns: dict[str, list[Any]] = {}

    def on_fit_start(self, trainer: Trainer, module: LifelongModule) -> None:
        """Keep any step within one arrival, so that none is learned before it is predicted."""
        module.breaks.update(self._at_step)

    def on_train_batch_start(self, trainer: Trainer, module: LifelongModule, *_: Any) -> None:
        """Predict an arrival, if one begins."""
        if module.chosen is None or (arrival := self._at_step.get(module.chosen)) is None:
            return
        for name, learner in {MAIN: module.learner, **self.baselines}.items():
            for task in arrival.tasks:
                for key, values in predict_prequential(learner, task).items():
                    column = key if name == MAIN else f"{name}_{key}"
                    self._columns.setdefault(column, []).extend(values.tolist())

    def table(self) -> pd.DataFrame:
        """Return the rows predicted so far, in order of arrival and under their indices."""
        predictions = pd.DataFrame(self._columns)
        tasks = [task for arrival in self.arrivals for task in arrival.tasks]
        truth = {
            "task": [task.name for task in tasks for _ in range(len(task))],
            "target": [t.classes[y] if t.classes else y for t in tasks for y in t.y.tolist()],
        }
        indices = np.concatenate([rows for arrival in self.arrivals for rows in arrival.indices])
        table = pd.DataFrame(truth).join(predictions).set_axis(indices)
        return table[: len(predictions)].sort_index()

    def state_dict(self) -> dict[str, Any]:
        """Return the predictions, for a checkpoint."""
        return {"columns": self._columns}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo ``state_dict``."""
        self._columns = state_dict["columns"]
