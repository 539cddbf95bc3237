"""A learner's predictions as the columns of a table."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_lifelong.core.capabilities import GivesIntervals, predict_each
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task

Predictions: TypeAlias = dict[str, np.ndarray]


def predict_columns(
    learner: Learner[Any], names: Sequence[str | None], xs: Sequence[Any], level: float | None
) -> list[Predictions]:
    """Predict some tasks' rows. ``Model.predict`` documents the columns."""
    if learner.likelihood.has_classes or not isinstance(learner, GivesIntervals):
        level = None
    found = predict_each(learner, names, xs, level)
    return [_columns(learner, name, each) for name, each in zip(names, found, strict=True)]


def _columns(learner: Learner[Any], name: str | None, found: Sequence[Tensor]) -> Predictions:
    values, *ends = (each.numpy(force=True) for each in found)
    if not learner.likelihood.has_classes:
        return dict(zip(("prediction", "lower", "upper"), (values, *ends), strict=False))
    classes = np.array(learner.classes(name), dtype=object)
    if not learner.likelihood.per_class:
        return {"prediction": classes[(values > 0.5).astype(int)], "probability": values}
    return {"prediction": classes[values.argmax(1)], "probability": values.max(1)}


def predict_prequential(learner: Learner[Any], task: Task) -> Predictions:
    """Predict rows without their labels. Before anything is learned, there is no prediction."""
    if learner.names:
        known = learner.needs_names and task.name in learner
        return predict_columns(learner, [task.name if known else None], [task.x], None)[0]
    blank = np.full(len(task), torch.nan)
    if not task.likelihood.has_classes:
        return {"prediction": blank}
    return {"prediction": np.full(len(task), None), "probability": blank}


def concat_predictions(parts: Sequence[Predictions], indices: Sequence[np.ndarray]) -> pd.DataFrame:
    """Join predictions into one table, indexed and sorted by their rows' positions."""
    columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return pd.DataFrame(columns, np.concatenate(indices)).sort_index().infer_objects()
