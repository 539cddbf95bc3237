"""How much a task's scores rise when one column of its rows changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.serving import HasWeights


class Changes(NamedTuple):
    """``k`` changes to a row, each from ``row * kept + ends[0]`` to ``row * kept + ends[1]``."""

    kept: Tensor  # (k, d)
    ends: Tensor  # (k, 2, d)
    typical: Tensor  # (d,) the row to change, for a learner that keeps none


def predictor_contrasts(
    learner: Learner[Any], names: Sequence[str], changes: Changes
) -> tuple[Tensor, Tensor]:
    """Return the means and variances ``(rows, k)`` of the rises, from each task's predictor.

    There is a row for each task, or for each class of each multiclass task. The variances are NaN
    unless the predictor knows them.
    """
    likelihood, means, variances = learner.likelihood, [], []
    for predictor in map(learner.predictor, names):
        if isinstance(predictor, HasWeights):
            mean, variance = predictor.contrasts(changes.ends[:, 1] - changes.ends[:, 0])
        else:
            rows = changes.typical * changes.kept[:, None] + changes.ends
            values = predictor(rows.flatten(0, 1)).view(len(rows), 2, -1)
            scores = values.log() if likelihood.per_class else link(likelihood, values)
            mean = scores[:, 1] - scores[:, 0]
            variance = torch.full_like(mean[:, 0], torch.nan)
        if likelihood.per_class:  # only the differences between classes mean anything
            mean, variance = mean - mean.mean(1, True), variance * (1 - 1 / mean.shape[1])
        means.append(mean.T)
        variances.append(variance.expand_as(mean.T))
    return torch.cat(means), torch.cat(variances)


def link(likelihood: Likelihood, predictions: Tensor) -> Tensor:
    """Put predictions on the scale where effects add up: log odds, log counts, or as they are."""
    if likelihood.has_classes:
        return predictions.logit(1e-15)
    return predictions if likelihood.is_gaussian else predictions.clamp_min(1e-15).log()
