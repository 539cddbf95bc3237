"""Lightning's trainer and loggers, from the config."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from torch_lifelong.cli.config import create
from torch_lifelong.cli.hardware import OWN_KEYS
from torch_lifelong.cli.team import RankContext
from torch_lifelong.errors import InputError
from torch_lifelong.loop import AtomicCheckpointIO, Replicated
from torch_lifelong.utils import distributed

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


class _Launched(LightningEnvironment):
    """Keeps Lightning from starting ranks, or from guessing at a cluster: both are settled."""

    def __init__(self, context: RankContext) -> None:
        super().__init__()
        self._context = context

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._context.local_rank

    def node_rank(self) -> int:
        return distributed.rank() // len(self._context.hardware.devices)

    def teardown(self) -> None:
        """Leave the launcher's variables for the next job of a sweep."""


def make_trainer(
    settings: dict[str, Any],
    context: RankContext,
    callbacks: list[Callback],
    loggers: Any,
    folder: Path,
) -> Trainer:
    """Return a quiet trainer for this rank."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for message in _QUIET:
        warnings.filterwarnings("ignore", message)

    (devices, n_nodes), on_gpu = context.hardware, context.device.type == "cuda"
    try:
        # The precision stays out: it is the networks', and they see to it themselves.
        return Trainer(
            **{key: value for key, value in settings.items() if key not in OWN_KEYS},
            accelerator=context.device.type,
            devices=[device.index for device in devices] if on_gpu else len(devices),
            num_nodes=n_nodes,
            strategy=Replicated() if distributed.world_size() > 1 else "auto",
            max_epochs=1,
            callbacks=callbacks,
            logger=loggers or False,
            plugins=[AtomicCheckpointIO(), _Launched(context)],
            default_root_dir=folder,
            enable_model_summary=False,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from error


@contextmanager
def open_loggers(config: dict[str, Any], folder: Path) -> Iterator[list[Logger]]:
    """Open the loggers, on the first rank."""
    chosen = config["logger"].values() if distributed.rank() == 0 else ()
    with ExitStack() as stack:
        loggers = [create("logger", each, save_dir=str(folder)) for each in chosen]
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                # Lightning leaves the run open, and the next job of a sweep would join it.
                stack.enter_context(logger.experiment)
                logger.log_hyperparams(config)
        yield loggers
