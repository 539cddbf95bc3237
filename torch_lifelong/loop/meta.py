"""The callback that works between tasks."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_lifelong.curricula import Curriculum, Given
from torch_lifelong.errors import require_count
from torch_lifelong.loop.module import LifelongModule


class CurriculumCallback(Callback):
    """Chooses each task just before its step, and updates the shared knowledge just after.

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
        for name, limit in (("The budget of tasks", max_tasks), ("The budget of rows", max_rows)):
            if limit is not None:
                require_count(name, limit)
        self.curriculum = curriculum or Given()
        self.max_tasks, self.max_rows = max_tasks, max_rows

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Show the curriculum its candidates."""
        module = cast(LifelongModule, pl_module)
        module.stream.start(self.curriculum, self.max_tasks, self.max_rows)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Choose the task, if the budget allows one."""
        module = cast(LifelongModule, pl_module)
        module.chosen = module.stream.choose()
        module.over_budget = module.chosen is None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Learn from its solution."""
        module = cast(LifelongModule, pl_module)
        if module.chosen is not None and module.solution is not None:
            module.learner.update(module.solution)
            module.stream.advance(module.chosen)
            module.chosen = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Let the learner do its deferred work."""
        cast(LifelongModule, pl_module).learner.consolidate()


MetaCallback = CurriculumCallback
