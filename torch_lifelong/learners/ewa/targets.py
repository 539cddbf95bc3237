"""The scale of each task's targets, which never depends on a label not yet revealed."""

from torch import Tensor, nn

from torch_lifelong.core.state import Records, Slot
from torch_lifelong.core.task import Task
from torch_lifelong.learners.ewa.scaling import Scale

# Until this many targets are known, their scale is updated at every row and its result limited.
FEW_ROWS, LIMIT = 20, 3.0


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
        own = None if afresh else self.tasks.get(task.name)
        scale = own or self.revealed.peek() or identity
        if scale.variance > 0 and (own or scale.n_rows >= FEW_ROWS):
            return scale.apply(y), scale, scale
        before, after = scale.along(y)
        return before.apply(y).clamp(-LIMIT, LIMIT), before, after

    def keep(self, task: Task, scale: Scale) -> None:
        """Note a task's own scale, and reveal its targets."""
        revealed = self.revealed.peek() or Scale.identity(task.x)
        self.revealed.put(revealed.along(task.targets()[:, 0])[1])
        self.tasks[task.name] = scale
