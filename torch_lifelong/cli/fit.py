"""A run's loop: its callbacks and baselines, and its resumption."""

import signal
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torch_lifelong.cli.data import open_curriculum
from torch_lifelong.cli.folder import CHECKPOINT
from torch_lifelong.cli.team import RankContext
from torch_lifelong.cli.trainer import make_trainer, open_loggers
from torch_lifelong.core.bandit import mixed
from torch_lifelong.core.task import Task
from torch_lifelong.learners import Deep, FineTuning, Isolated, Learner, Pooled
from torch_lifelong.loop import (
    BanditRegret,
    CurriculumCallback,
    LifelongModule,
    Scoring,
    TaskCheckpoint,
    TransferCurve,
)
from torch_lifelong.loop.online import OnlinePredictions
from torch_lifelong.loop.progress import TaskProgress
from torch_lifelong.loop.signals import Stopped
from torch_lifelong.metrics.scoreboard import Scoreboard
from torch_lifelong.runs.data import Splits
from torch_lifelong.utils import distributed

# On narrower tasks, threads only wait for each other, and slow every other job on the machine.
THREADED_WIDTH = 128
# With more labels than this, the tasks have little for one pooled model to share.
MOST_POOLED_LABELS = 200


def fit(
    learner: Learner[Any],
    data: Splits,
    config: dict[str, Any],
    folder: Path,
    context: RankContext,
) -> Scoreboard:
    """Learn the stream, going on from the folder's checkpoint if it has one."""
    if data.train[0].width < THREADED_WIDTH and not data.train[0].is_raw:
        torch.set_num_threads(1)

    share = config["data"]["bandit"]
    stream = mixed(data.train, share, config["data"]["actions"], config["seed"])
    scored = {test.name for test in data.test} & {task.name for task in data.train}
    compared = config["baselines"] and (scored or data.arrivals) and not share
    baselines = _baselines(learner, data.train) if compared else {}
    scoring = Scoring(data.test, baselines, matrix=config["matrix"])
    checkpoint = folder / CHECKPOINT
    callbacks: list[Callback] = [
        CurriculumCallback(
            open_curriculum(config, data),
            max_tasks=config["budget"]["tasks"],
            max_rows=config["budget"]["rows"],
        ),
        scoring,
        TaskCheckpoint(checkpoint, **config["checkpoint"]),
    ]
    curve = TransferCurve(data.evaluation, data.test, config["data"]["evaluation"]["points"])
    if data.evaluation:
        callbacks.append(curve)
    online = OnlinePredictions(data.arrivals, baselines)
    if data.arrivals:
        callbacks.append(online)
    regret = BanditRegret(afresh=config["baselines"])
    if share:
        callbacks.append(regret)
    if config["trainer"].get("enable_progress_bar", True):
        callbacks.append(TaskProgress("step" if data.arrivals else "task"))
    module = LifelongModule(learner, stream, config["seed"])
    resumed = distributed.rank_zero_call(checkpoint.exists)
    with open_loggers(config, folder) as loggers:
        trainer = make_trainer(config["trainer"], context, callbacks, loggers, folder)
        if resumed:
            print(f"Resuming from {checkpoint}.", flush=True)
        try:
            trainer.fit(module, ckpt_path=checkpoint if resumed else None)
        except (Stopped, SIGTERMException) as stop:
            print("Stopped. The same command goes on from here.", flush=True)
            sys.exit(stop.code or 128 + signal.SIGTERM)
    if not scoring.board.final:  # the checkpoint was of the last task, so no step ran
        learner.consolidate()
        scoring.finish(learner)
        if data.evaluation:
            curve.finish(trainer, module)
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
