"""The LightningModule, which works within a task."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import Tensor

from torch_lifelong.core.bandit import Bandit
from torch_lifelong.core.capabilities import PlaysBandits
from torch_lifelong.core.task import Task
from torch_lifelong.curricula.stream import TaskStream
from torch_lifelong.errors import InputError, require
from torch_lifelong.learners import Learner, Solution
from torch_lifelong.loop.strategy import Replicated


class LifelongModule(LightningModule):
    """Solves one task in each training step.

    A task may be a ``Bandit``, which is played with draws from ``seed``.

    Attributes:
        pool: The tasks not yet learned, by their position in ``tasks``.
        order: The positions of those that are, in the order of learning.
        n_rows: The rows of those tasks.
        solution: The last step's result.
        regrets: Those of its rounds, if it was a bandit.
    """

    def __init__(
        self, learner: Learner[Any], tasks: Iterable[Task | Bandit], seed: int = 0
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.learner = learner
        self.tasks: list[Any] = list(tasks)
        self.seed = seed
        if not self.tasks:
            raise InputError("There are no tasks to learn.")
        for kind in dict.fromkeys(task.kind for task in self.tasks):
            learner.check_kind(kind)
        if any(isinstance(task, Bandit) for task in self.tasks):
            require(
                isinstance(learner, PlaysBandits),
                "A bandit's learner",
                type(learner).__name__,
                "hierarchical",
            )
        self.stream = TaskStream(learner, self.tasks)
        self.over_budget = False
        self.chosen: int | None = None
        self.solution: Solution[Any] | None = None
        self.regrets: Tensor | None = None

    pool = property(attrgetter("stream.pool"))
    order = property(attrgetter("stream.order"))
    n_rows = property(attrgetter("stream.n_rows"))

    def setup(self, stage: str) -> None:
        """Refuse a strategy that would take this for a network."""
        if self.trainer.world_size > 1 and not isinstance(self.trainer.strategy, Replicated):
            raise InputError("On several devices, give the Trainer strategy=Replicated().")

    def train_dataloader(self) -> range:
        """Count the steps. A real loader would prefetch, and so choose tasks from stale state."""
        return range(len(self.tasks))

    def configure_optimizers(self) -> None:
        """Return none: a learner updates itself."""

    def training_step(self, batch: int, batch_idx: int) -> None:
        """Solve the task that the meta-callback chose."""
        if self.chosen is None:
            raise InputError("LifelongModule needs a MetaCallback or CurriculumCallback.")
        if isinstance(task := self.pool[self.chosen], Bandit):
            self.solution, self.regrets = cast(PlaysBandits, self.learner).play(task, self.seed)
        else:
            self.solution, self.regrets = self.learner.solve(task), None
        # Lightning counts steps, for `max_steps` and its checkpoints, by a stand-in optimiser's.
        # Stepping that would wake the gradient scaler of "16-mixed", which has scaled nothing.
        steps = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        steps.increment_ready()
        steps.increment_completed()

    def on_train_batch_start(self, batch: int, batch_idx: int) -> int | None:
        """End the epoch when no task or no budget is left."""
        return None if self.pool and not self.over_budget else -1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keep the place in the stream."""
        checkpoint["order"] = list(self.order)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Go back to the place in the stream."""
        self.stream.seek(checkpoint["order"])
