"""A run's output folder: who may write to it, and whether a run in it goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from torch_lifelong.cli.job import is_restarted
from torch_lifelong.errors import InputError
from torch_lifelong.utils.files import write_text

CONFIG, CHECKPOINT, SUMMARY = "config.yaml", "checkpoint.ckpt", "summary.json"
RESULTS = (
    SUMMARY,
    CHECKPOINT,
    "model.pt",
    "tasks.csv",
    "matrix.csv",
    "bandits.csv",
    "curve.csv",
    "online.csv",
    "scores.csv",
    "report.html",
)
# These change how a run goes, but not what it gives.
INCIDENTAL = ("out", "overwrite", "trainer", "logger", "checkpoint", "extraction", "limits")


def output_folder(out: Any) -> Path:
    """Return ``out``, or this job's folder in it during a sweep."""
    hydra = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN:
        return Path(hydra.runtime.output_dir)
    if out is None or not str(out):
        raise InputError("out must name a folder.")
    return Path(str(out)).expanduser()


@contextmanager
def claimed(folder: Path, config: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this run, refusing if another one is in it or was."""
    if folder.is_file():
        raise InputError(f"out must name a folder, but {str(folder)!r} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {str(folder)!r}.") from None
    try:
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        other = _another_run(folder, config)
        # A requeued job repeats its command, and must not overwrite its own progress.
        if config["overwrite"] is True and (other or not is_restarted()):
            for name in RESULTS:
                (folder / name).unlink(missing_ok=True)
        elif other:
            raise InputError(
                f"{str(folder)!r} already holds {other}. "
                "Choose another out=, or pass overwrite=true."
            )
        if not (folder / SUMMARY).exists():
            write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        yield
    finally:
        lock.release()


def _another_run(folder: Path, config: dict[str, Any]) -> str | None:
    """Describe what the folder holds, unless that is nothing or this very run."""
    found = [name for name in (*RESULTS, CONFIG) if (folder / name).exists()]
    if not found:
        return None
    try:
        earlier = yaml.safe_load((folder / CONFIG).read_bytes()) if CONFIG in found else None
    except yaml.YAMLError:
        earlier = None
    if not isinstance(earlier, dict) or "fingerprint" not in earlier:
        return found[0]
    changed = [key for key in config if key not in INCIDENTAL and earlier.get(key) != config[key]]
    if not changed or found == [CONFIG]:
        return None
    cause = "the data or the starting model" if "fingerprint" in changed[0] else changed[0]
    return f"a different run ({cause} differs)"
