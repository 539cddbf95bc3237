"""``hierarchical`` on a local Dask cluster of one worker, and of two."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.dataframe as dd
import numpy as np
from dask.distributed import Client

from scripts.benchmarks import linear
from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong import Model
from torch_lifelong.learners import Hierarchical

# The tasks, the rows of each, and whether they are shuffled.
CASES = [(1_000, 8_000, True), (8_000, 1_000, False), (40_000, 100, True)]
LOCAL = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
LOCAL |= {"silence_logs": logging.ERROR}


def learn(path: Path) -> None:
    """Learn a file, with a partition for each row group."""
    frame = dd.read_parquet(path, split_row_groups=True)
    Model(Hierarchical(), "task", "target").learn(frame)


def timed(n_workers: int, path: Path, small: Path) -> float:
    """Start a cluster, let its workers import what they need, and time a pass."""
    with Client(n_workers=n_workers, **LOCAL) as client:
        client.run(__import__, "torch_lifelong.model.large.dask")
        learn(small)
        return seconds(learn, path)


def row(n_tasks: int, n_rows: int, shuffled: bool) -> list[str]:
    """Time both in turns."""
    with TemporaryDirectory() as folder:
        linear.write(path := Path(folder, "t.parquet"), n_tasks, n_rows, shuffled)
        linear.write(small := Path(folder, "small.parquet"), 100, 10)
        one, two = np.array([[timed(n, path, small) for n in (1, 2)] for _ in range(3)]).T
    what = f"{n_tasks:,} tasks of {n_rows:,} rows, {'shuffled' if shuffled else 'in order'}"
    return [what, f"{np.median(one):.1f}", f"{np.median(two):.1f}", spread(one / two, 2)]


def main() -> None:
    """Print the table."""
    print_table(["", "one worker, s", "two, s", "times faster"], (row(*case) for case in CASES))
