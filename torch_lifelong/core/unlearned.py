"""A copy of a learner as it was before any task."""

import inspect
from copy import deepcopy
from typing import Any

from torch import nn

from torch_lifelong.core.learner import Learner


def unlearned(learner: Learner[Any]) -> Learner[Any]:
    """Return a learner with the same settings and roles that has learned nothing."""
    if not learner.names:
        return deepcopy(learner)
    parameters = inspect.signature(type(learner)).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    fresh = type(learner)(**{name: _unlearned_argument(getattr(learner, name)) for name in names})
    if learner.scenario:
        fresh.set_scenario(learner.scenario)
    fresh.first_schema = learner.schema
    return fresh.to(learner.anchor.device)


def _unlearned_argument(value: Any) -> Any:
    """Copy a constructor's argument, such as a bank with its weights, but reset any learners."""
    if isinstance(value, Learner):
        return unlearned(value)
    if isinstance(value, dict | nn.ModuleDict):
        return {key: _unlearned_argument(item) for key, item in value.items()}
    if isinstance(value, list | nn.ModuleList):
        return list(map(_unlearned_argument, value))
    return tuple(map(_unlearned_argument, value)) if type(value) is tuple else deepcopy(value)
