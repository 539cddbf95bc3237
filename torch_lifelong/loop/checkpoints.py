"""Checkpoints between tasks, written so that a kill never leaves half of one."""

import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from torch_lifelong.errors import require_count, require_positive
from torch_lifelong.loop.module import LifelongModule
from torch_lifelong.storage import read_tensors, replacing


class AtomicCheckpointIO(CheckpointIO):
    """A trainer plug-in. Lightning's own writer is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Write beside ``path``, sync, and replace it."""
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        """Read tensors and plain values only."""
        return read_tensors(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        """Delete the file."""
        Path(path).unlink(missing_ok=True)


class TaskCheckpoint(Checkpoint):
    """Saves the run to one file. As a ``Checkpoint``, it runs after the other callbacks.

    Args:
        path: The file, which ``Trainer.fit`` resumes from as ``ckpt_path``.
        every: Save after this many tasks.
        seconds: Save when this long has passed. Unlike ``every``, it keeps the cost of
            saving a small share of a long run.
    """

    def __init__(self, path: str | Path, every: int | None = None, seconds: float = 30.0) -> None:
        if every is not None:
            require_count("checkpoint.every", every)
        require_positive("checkpoint.seconds", seconds)
        self.path, self.every, self.seconds = Path(path), every, seconds
        self._saved = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Save if it is time, or if the process has been told to stop."""
        counted = self.every and len(cast(LifelongModule, pl_module).order) % self.every == 0
        if counted or trainer.received_sigterm or time.monotonic() - self._saved >= self.seconds:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved = time.monotonic()
