"""The callback that draws the transfer curve."""

from collections.abc import Sequence
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_lifelong.core.task import Task
from torch_lifelong.errors import require_count
from torch_lifelong.loop.module import LifelongModule
from torch_lifelong.metrics.curve import Evaluation, curve_steps, defined_mean


class TransferCurve(Callback):
    """Scores evaluation tasks as the stream goes on. List it after the ``CurriculumCallback``.

    Args:
        trains: The rows on which each evaluation task is solved. They are never learned.
        tests: The rows on which it is scored, under the same names.
        n_points: Take this many evenly spaced points, where scoring is costly.

    Attributes:
        points: The tasks and rows learned and the mean score, at steps that grow further apart.
    """

    def __init__(
        self, trains: Sequence[Task], tests: Sequence[Task], n_points: int | None = None
    ) -> None:
        if n_points is not None:
            require_count("points", n_points)
        self.trains, self.tests, self.n_points = trains, tests, n_points
        self.points: list[tuple[int, int, float]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Prepare the evaluation."""
        module = cast(LifelongModule, pl_module)
        self._evaluation = Evaluation(module.learner, self.trains, self.tests)
        last, count = len(module.tasks), self.n_points
        steps = [last * i // count for i in range(count)] if count else curve_steps(last)
        self._steps = set(steps) - {last}  # which `finish` takes

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Take a point if one is due."""
        if len(cast(LifelongModule, pl_module).order) in self._steps:
            self._take(trainer, cast(LifelongModule, pl_module))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take the last point."""
        self.finish(trainer, cast(LifelongModule, pl_module))

    def finish(self, trainer: Trainer, module: LifelongModule) -> None:
        """Take the last point afresh, as a batch learner has only now been fitted."""
        if module.order:
            self.on_fit_start(trainer, module)
            self.points = [point for point in self.points if point[0] < len(module.order)]
            self._take(trainer, module)

    def state_dict(self) -> dict[str, Any]:
        """Return the points, for a checkpoint."""
        return {"points": self.points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo ``state_dict``."""
        self.points = list(state_dict["points"])

    def _take(self, trainer: Trainer, module: LifelongModule) -> None:
        value = defined_mean(self._evaluation.scores())
        self.points.append((len(module.order), module.n_rows, value))
        for logger in trainer.loggers:
            logger.log_metrics({"evaluation": value}, step=len(module.order))
