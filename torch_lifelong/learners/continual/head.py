"""A linear output layer that grows with the labels."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torch_lifelong.core.state.records import from_bytes, to_bytes
from torch_lifelong.core.task import Label

# In place of a task's number, for an output that all tasks share.
SHARED = -1


class Head(nn.Module):
    """Has an output, or unit, for each label; or in the task scenario, for each label of each task.

    Attributes:
        units: The task and the label of each.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, 0, device="cpu"))
        self.bias = nn.Parameter(torch.empty(0, device="cpu"))
        self.units: dict[tuple[int, Label], int] = {}

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits of all units."""
        return linear(features, self.weight, self.bias)

    def add(self, task: int, labels: tuple[Label, ...], width: int) -> list[int]:
        """Return the units of some labels. New ones are drawn as those of ``nn.Linear`` are."""
        new = [(task, label) for label in labels if (task, label) not in self.units]
        self.units = self.units | {key: place for place, key in enumerate(new, len(self.units))}
        drawn = ((2 * torch.rand(len(new), width + 1) - 1) / math.sqrt(max(width, 1))).to(self.bias)
        # New parameters, as autograd remembers the shapes of the old ones.
        self.weight = nn.Parameter(torch.cat([self.weight.view(-1, width), drawn[:, 1:]]))
        self.bias = nn.Parameter(torch.cat([self.bias, drawn[:, 0]]))
        return [self.units[task, label] for label in labels]

    def get_extra_state(self) -> Tensor:
        """Put the units in the state dict."""
        return to_bytes(list(self.units))

    def set_extra_state(self, state: Tensor) -> None:
        """Take the units from the state dict."""
        self.units = {(task, label): place for place, (task, label) in enumerate(from_bytes(state))}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *report: Any) -> None:
        for name in ("weight", "bias"):
            if prefix + name in state_dict:
                shape = state_dict[prefix + name].shape
                setattr(self, name, nn.Parameter(self.bias.new_empty(shape)))
        super()._load_from_state_dict(state_dict, prefix, *report)


def grown(old: Tensor, like: Tensor, fill: Tensor | None = None) -> Tensor:
    """Extend what was kept of a parameter to the head's new units: by zeros, or from ``fill``."""
    if old.shape == like.shape:
        return old
    rest = (torch.zeros_like(like) if fill is None else fill.detach())[len(old) :]
    return torch.cat([old, rest.to(old)])
