"""A run's loop: its callbacks and baselines, and its resumption."""

import signal
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torch_lifelong.core.bandit import mixed
from torch_lifelong.core.task import Task
from torch_lifelong.learners import Deep, FineTuning, Isolated, Learner, Pooled
from torch_lifelong.loop import (
    BanditRegret,
    CurriculumCallback,
    LifelongModule,
    OnlinePredictions,
    Scoring,
    TaskCheckpoint,
    TransferCurve,
)
from torch_lifelong.loop.checkpoints import Stopped
from torch_lifelong.metrics.scoreboard import Scoreboard
from torch_lifelong.runs.data import Splits
from torch_lifelong.runs.devices import TrainerSettings
from torch_lifelong.runs.folder import CHECKPOINT
from torch_lifelong.runs.options import Options
from torch_lifelong.runs.trainer import open_trainer
from torch_lifelong.utils import distributed

# With more labels than this, the tasks have little for one pooled model to share.
MOST_POOLED_LABELS = 200


def fit(
    learner: Learner[Any],
    data: Splits,
    folder: Path,
    given: Trainer | TrainerSettings,
    options: Options,
    record: dict[str, Any],
) -> Scoreboard:
    """Learn the stream, going on from the folder's checkpoint if it has one."""
    stream = mixed(data.train, options.bandit, options.actions, options.seed)
    scored = {test.name for test in data.test} & {task.name for task in data.train}
    compared = options.baselines and (scored or data.arrivals) and not options.bandit
    baselines = _baselines(learner, data.train) if compared else {}
    scoring = Scoring(data.test, baselines, matrix=options.matrix)
    checkpoint = folder / CHECKPOINT
    curve = TransferCurve(data.evaluation, data.test, options.curve_points)
    online = OnlinePredictions(data.arrivals, baselines)
    regret = BanditRegret(afresh=options.baselines)
    optional = {curve: data.evaluation, online: data.arrivals, regret: options.bandit}
    callbacks: list[Callback] = [
        CurriculumCallback(
            options.curriculum, max_tasks=options.max_tasks, max_rows=options.max_rows
        ),
        scoring,
        TaskCheckpoint(checkpoint, options.checkpoint_every, options.checkpoint_seconds),
        *(callback for callback, wanted in optional.items() if wanted),
    ]
    module = LifelongModule(learner, stream, options.seed)
    resumed = distributed.rank_zero_call(checkpoint.exists)
    unit = "step" if data.arrivals else "task"
    with open_trainer(given, callbacks, folder, record, unit) as trainer:
        if resumed:
            print(f"Resuming from {checkpoint}.", flush=True)
        try:
            trainer.fit(module, ckpt_path=checkpoint if resumed else None)
        except (Stopped, SIGTERMException) as stop:
            print("Stopped. The same command goes on from here.", flush=True)
            sys.exit(stop.code or 128 + signal.SIGTERM)
    scoring.board.curve = curve.points
    scoring.board.online = online.table() if data.arrivals else None
    scoring.board.bandits = regret.rows
    return scoring.board


def _baselines(learner: Learner[Any], tasks: list[Task]) -> dict[str, Learner[Any]]:
    if isinstance(learner, Deep):
        return {} if learner.is_baseline else {"fine_tuning": FineTuning.beside(learner)}
    if tasks[0].is_raw or not learner.needs_names:  # they would be told each row's task
        return {}
    if len({label for task in tasks for label in task.classes}) > MOST_POOLED_LABELS:
        return {"isolated": Isolated()}
    return {"isolated": Isolated(), "pooled": Pooled()}
