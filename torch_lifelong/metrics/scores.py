"""One task's score on its held-out rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.task import Label, Task
from torch_lifelong.learners import Learner


class Measure(NamedTuple):
    """The score that goes with a kind of task."""

    name: str
    higher_is_better: bool


MEASURES: dict[Kind, Measure] = {
    "regression": Measure("rmse", higher_is_better=False),
    "binary": Measure("auc", higher_is_better=True),
    "multiclass": Measure("accuracy", higher_is_better=True),
}


def score(predictions: Tensor, classes: tuple[Label, ...], test: Task) -> float:
    """Score predictions, whose columns are ``classes``, by the measure for the task's kind."""
    if test.likelihood.is_gaussian:
        return float((predictions - test.y).square().mean().sqrt())
    if test.kind == "binary":
        return area_under_curve(predictions, test.y == int(classes[1] == test.classes[1]))
    columns = [classes.index(label) if label in classes else -1 for label in test.classes]
    return float((predictions.argmax(1) == test.y.new_tensor(columns)[test.y]).double().mean())


def present_score(learner: Learner[Any], test: Task) -> float:
    """Score a learned task today. A learner that needs no names is told none."""
    name = test.name if learner.needs_names else None
    return score(learner.predict(name, test.x), learner.classes(name), test)


def area_under_curve(scores: Tensor, positive: Tensor) -> float:
    """Return the chance that a positive row outranks a negative one; NaN if either is absent."""
    negatives, positives = scores[~positive].sort().values, scores[positive]
    if not (len(negatives) and len(positives)):
        return math.nan
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return int((below + not_above).sum()) / (2 * len(negatives) * len(positives))
