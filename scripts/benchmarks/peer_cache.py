"""The peers' errors, each measured once under a time limit and then kept in a file."""

import hashlib
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from scripts.benchmarks.panels import Panel
from scripts.benchmarks.peer_panels import CPU_SECONDS, Peers, Predict

CACHE = Path(__file__).with_name("peer_errors.csv")
COLUMNS = ["table", "digest", "peer", "test", "new", "note"]


def errors(panel: Panel, predict: Predict) -> list[float]:
    """Return the errors on known and on new tasks."""
    return [panel.error(split, predict(panel.part(split))) for split in ("test", "new")]


def peer_errors(panel: Panel, peers: Peers) -> dict[str, list[float]]:
    """Return each installed peer's errors, which are NaN if it failed or ran out of time."""
    digest = hashlib.sha256((panel.rows.to_csv() + str(panel[2:])).encode()).hexdigest()[:16]
    kept = pd.read_csv(CACHE, dtype={"digest": str}) if CACHE.exists() else None
    results = {}
    for name, fit in peers.items():
        if kept is None or (row := kept[(kept["digest"] == digest) & (kept["peer"] == name)]).empty:
            try:
                cells = [panel.name, digest, name, *_measure(panel, fit)]
            except ModuleNotFoundError as error:
                _note(f"{name} is skipped, because {error.name} is not installed.")
                continue
            row = pd.DataFrame([cells], columns=COLUMNS)
            row.to_csv(CACHE, mode="a", header=not CACHE.exists(), index=False)
        test, new, note = row.iloc[0][["test", "new", "note"]]
        if pd.notna(note):
            _note(f"{name} is left out on {panel.name}: {note}")
        results[name] = [test, new]
    return results


def _measure(
    panel: Panel, fit: Callable[[Panel], Predict | None]
) -> tuple[float, float, str | None]:
    """Run a peer in a process of its own. Return its errors, or why there are none."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return *pool.submit(_limited_errors, panel, fit).result(), None
        except ModuleNotFoundError:
            raise
        except BrokenProcessPool:
            return np.nan, np.nan, f"it crashed, or took over {CPU_SECONDS} CPU seconds."
        except Exception as error:  # Each library has errors of its own.
            return np.nan, np.nan, " ".join(f"{type(error).__name__}: {error}".split())


def _limited_errors(panel: Panel, fit: Callable[[Panel], Predict | None]) -> list[float]:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    predict = fit(panel)
    return errors(panel, predict) if predict else [np.nan, np.nan]


@cache
def _note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
