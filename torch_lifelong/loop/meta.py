"""The callback that works between tasks."""

import math
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_lifelong.curricula import Curriculum, Given
from torch_lifelong.errors import InputError, require_count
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
        self.curriculum.start(module.learner, module.tasks)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Choose the task, if the budget allows one."""
        module = cast(LifelongModule, pl_module)
        module.over_budget = len(module.order) >= (self.max_tasks or math.inf)
        if module.pool and not module.over_budget:
            chosen = self.curriculum.choose(module.learner, module.pool)
            task = module.pool[chosen]
            module.over_budget = module.n_rows + len(task) > (self.max_rows or math.inf)
            if not module.over_budget:
                module.chosen = chosen
            elif not module.order:
                raise InputError(
                    f"The first task, {task.name!r}, has {len(task)} rows: more than the budget."
                )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Learn from its solution."""
        module = cast(LifelongModule, pl_module)
        if module.chosen is not None and module.solution is not None:
            module.learner.update(module.solution)
            module.order.append(module.chosen)
            module.n_rows += len(module.pool.pop(module.chosen))
            module.chosen = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Let the learner do its deferred work."""
        cast(LifelongModule, pl_module).learner.consolidate()


MetaCallback = CurriculumCallback
