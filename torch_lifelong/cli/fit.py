"""Setting up Lightning for a run, and running it."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torch_lifelong import ranks
from torch_lifelong.cli.config import create
from torch_lifelong.cli.data import open_curriculum
from torch_lifelong.cli.folder import CHECKPOINT
from torch_lifelong.cli.hardware import OWN_KEYS
from torch_lifelong.cli.stream import Prepared
from torch_lifelong.cli.team import Seat
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Deep, FineTuning, Isolated, Learner, Pooled
from torch_lifelong.loop import (
    AtomicCheckpointIO,
    BanditRegret,
    LifelongModule,
    MetaCallback,
    Replicated,
    Scoring,
    TaskCheckpoint,
    TransferCurve,
)
from torch_lifelong.loop.online import OnlinePredictions
from torch_lifelong.loop.progress import TaskProgress
from torch_lifelong.loop.signals import Stopped
from torch_lifelong.metrics.scoreboard import Scoreboard
from torch_lifelong.tasks.bandit import mixed
from torch_lifelong.tasks.task import Task

# On narrower tasks, threads only wait for each other, and slow every other job on the machine.
THREADED_WIDTH = 128
# With more labels than this, the tasks have little for one pooled model to share.
MOST_POOLED_LABELS = 200
# Lightning's advice for gradient training, none of which applies to this loop.
_QUIET = (
    ".*configure_optimizers. returned .None",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*GPU available but not used",
    ".*`srun` command is available",
    ".*in eval mode at the start of training",
)


def fit(
    learner: Learner[Any], data: Prepared, config: dict[str, Any], folder: Path, seat: Seat
) -> Scoreboard:
    """Learn the stream, going on from the folder's checkpoint if it has one."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for message in _QUIET:
        warnings.filterwarnings("ignore", message)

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
        MetaCallback(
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
    resumed = ranks.on_first(checkpoint.exists)
    with _loggers(config, folder) as loggers:
        trainer = _trainer(config["trainer"], seat, callbacks, loggers, folder)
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


class _Seated(LightningEnvironment):
    """Keeps Lightning from starting ranks, or from guessing at a cluster: both are settled."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._seat.local_rank

    def node_rank(self) -> int:
        return ranks.rank() // len(self._seat.hardware.devices)

    def teardown(self) -> None:
        """Leave the launcher's variables for the next job of a sweep."""


def _trainer(
    settings: dict[str, Any], seat: Seat, callbacks: list[Callback], loggers: Any, folder: Path
) -> Trainer:
    (devices, n_nodes), on_gpu = seat.hardware, seat.device.type == "cuda"
    try:
        # The precision stays out: it is the networks', and they see to it themselves.
        return Trainer(
            **{key: value for key, value in settings.items() if key not in OWN_KEYS},
            accelerator=seat.device.type,
            devices=[device.index for device in devices] if on_gpu else len(devices),
            num_nodes=n_nodes,
            strategy=Replicated() if ranks.count() > 1 else "auto",
            max_epochs=1,
            callbacks=callbacks,
            logger=loggers or False,
            plugins=[AtomicCheckpointIO(), _Seated(seat)],
            default_root_dir=folder,
            enable_model_summary=False,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from error


@contextmanager
def _loggers(config: dict[str, Any], folder: Path) -> Iterator[list[Logger]]:
    """Open the loggers, on the first rank."""
    chosen = config["logger"].values() if ranks.rank() == 0 else ()
    with ExitStack() as stack:
        loggers = [create("logger", each, save_dir=str(folder)) for each in chosen]
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                # Lightning leaves the run open, and the next job of a sweep would join it.
                stack.enter_context(logger.experiment)
                logger.log_hyperparams(config)
        yield loggers


def _baselines(learner: Learner[Any], tasks: list[Task]) -> dict[str, Learner[Any]]:
    if isinstance(learner, Deep):
        return {} if learner.is_baseline else {"fine_tuning": FineTuning.beside(learner)}
    if tasks[0].is_raw or not learner.needs_names:  # they would be told each row's task
        return {}
    if len({label for task in tasks for label in task.classes}) > MOST_POOLED_LABELS:
        return {"isolated": Isolated()}
    return {"isolated": Isolated(), "pooled": Pooled()}
