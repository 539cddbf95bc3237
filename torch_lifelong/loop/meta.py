"""The callback that works between tasks."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_lifelong.curricula import Curriculum, Given
from torch_lifelong.loop.module import LifelongModule


class MetaCallback(Callback):
    """Chooses each task just before its step, and updates the shared knowledge just after.

    Args:
        curriculum: Which task comes next; by default, the order given.
    """

    def __init__(self, curriculum: Curriculum | None = None) -> None:
        self.curriculum = curriculum or Given()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Choose the task."""
        module = cast(LifelongModule, pl_module)
        if module.pool:
            module.chosen = self.curriculum.choose(module.learner, module.pool)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Learn from its solution."""
        module = cast(LifelongModule, pl_module)
        if module.chosen is not None and module.solution is not None:
            module.learner.update(module.solution)
            module.order.append(module.chosen)
            del module.pool[module.chosen]
            module.chosen = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Let the learner do its deferred work."""
        cast(LifelongModule, pl_module).learner.consolidate()
