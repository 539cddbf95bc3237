"""The callback that sets the order of tasks and the budget."""

from lightning.pytorch import Callback, Trainer

from torch_lifelong.curricula import Curriculum, Given
from torch_lifelong.errors import require_count
from torch_lifelong.loop.module import LifelongModule


class CurriculumCallback(Callback):
    """Has a curriculum choose each task just before its step, within a budget.

    Args:
        curriculum: Which task comes next; by default, the order given.
        max_tasks: End the run after this many tasks.
        max_rows: End it before the task that would take it past this many rows.
    """

    def __init__(
        self,
        curriculum: Curriculum | None = None,
        *,
        max_tasks: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        require_count("The budget of tasks", max_tasks, optional=True)
        require_count("The budget of rows", max_rows, optional=True)
        self.curriculum = curriculum or Given()
        self.max_tasks, self.max_rows = max_tasks, max_rows

    def on_fit_start(self, trainer: Trainer, module: LifelongModule) -> None:
        """Show the curriculum its candidates."""
        module.stream.start(self.curriculum, self.max_tasks, self.max_rows)
