"""The scale of each task's targets, which never depends on a label not yet revealed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_lifelong.core.state.records import Records, Slot
from torch_lifelong.core.task import Task

# Until this many targets are known, their scale is updated at every row and its result limited.
FEW_ROWS, LIMIT = 20, 3.0


class Scale(NamedTuple):
    """The moments of the targets revealed so far; or of each prefix, as vectors."""

    n_rows: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> "Scale":
        """Return the scale of no rows, which changes nothing."""
        return cls(like.new_zeros(()), like.new_zeros(()), like.new_ones(()))

    def along(self, y: Tensor) -> tuple["Scale", "Scale"]:
        """Return the scale before each of the targets ``(n,)``, and the one after them all."""
        origin = torch.where(self.n_rows > 0, self.mean, y[0])
        shifted = y - origin
        counts = self.n_rows + torch.ones_like(y).cumsum(0)
        means = shifted.cumsum(0) / counts
        variances = (self.n_rows * self.variance + shifted.square().cumsum(0)) / counts - means**2
        after = (counts, origin + means, variances.clamp_min(0))
        before = (torch.cat([old[None], new[:-1]]) for old, new in zip(self, after, strict=True))
        return Scale(*before), Scale(*(values[-1] for values in after))

    def apply(self, y: Tensor) -> Tensor:
        """Standardise targets. Until some have varied, all become zero."""
        varied = (self.variance > 0) & (self.n_rows > 0)
        return torch.where(varied, (y - self.mean) * self.variance.rsqrt(), 0.0)

    def undo(self, scaled: Tensor) -> Tensor:
        """Return to the units of the target."""
        return self.mean + self.variance.sqrt() * scaled


class TargetScales(nn.Module):
    """Gives a task the scale of all earlier targets, which it then keeps."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.revealed = Slot(Scale)
        self.tasks = Records(Scale)

    def scaled(self, task: Task, *, afresh: bool = False) -> tuple[Tensor, Scale, Scale]:
        """Return the targets for the head, the scale before each row, and the task's own.

        The last two are one object unless the scale moved from row to row.
        """
        y, identity = task.targets().flatten(), Scale.identity(task.x)
        if not (self.enabled and task.likelihood.is_gaussian):
            return y, identity, identity
        kept = None if afresh else self.tasks.get(task.name)
        scale = kept or self.revealed.peek() or identity
        if scale.variance > 0 and (kept or scale.n_rows >= FEW_ROWS):
            return scale.apply(y), scale, scale
        before, after = scale.along(y)
        return before.apply(y).clamp(-LIMIT, LIMIT), before, after

    def keep(self, task: Task, scale: Scale) -> None:
        """Note a task's own scale, and reveal its targets."""
        revealed = self.revealed.peek() or Scale.identity(task.x)
        self.revealed.put(revealed.along(task.targets()[:, 0])[1])
        self.tasks[task.name] = scale
