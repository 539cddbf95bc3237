"""A learner's predictions as the columns of a table."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from torch_lifelong.core.capabilities import GivesIntervals
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task

Predictions: TypeAlias = dict[str, np.ndarray]


def predict_columns(
    learner: Learner[Any], name: str | None, x: Any, level: float | None
) -> Predictions:
    """Predict one task's rows. ``Model.predict`` documents the columns."""
    values = learner.predict(name, x).numpy(force=True)
    if not learner.likelihood.has_classes:
        if level is None or not isinstance(learner, GivesIntervals):
            return {"prediction": values}
        lower, upper = learner.predict_interval(name, x, level)
        return {"prediction": values, "lower": lower.numpy(), "upper": upper.numpy()}
    classes = np.array(learner.classes(name), dtype=object)
    if not learner.likelihood.per_class:
        return {"prediction": classes[(values > 0.5).astype(int)], "probability": values}
    return {"prediction": classes[values.argmax(1)], "probability": values.max(1)}


def predict_prequential(learner: Learner[Any], task: Task) -> Predictions:
    """Predict rows without their labels. Before anything is learned, there is no prediction."""
    if learner.names:
        known = learner.needs_names and task.name in learner
        return predict_columns(learner, task.name if known else None, task.x, None)
    blank = np.full(len(task), torch.nan)
    if not task.likelihood.has_classes:
        return {"prediction": blank}
    return {"prediction": np.full(len(task), None), "probability": blank}


def concat_predictions(parts: Sequence[Predictions], indices: Sequence[np.ndarray]) -> pd.DataFrame:
    """Join predictions into one table, indexed and sorted by their rows' positions."""
    columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return pd.DataFrame(columns, np.concatenate(indices)).sort_index().infer_objects()
