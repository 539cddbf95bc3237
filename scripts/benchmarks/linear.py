"""Tables of related linear tasks, of any size."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri

from torch_lifelong.data.dedup.hashing import row_hashes
from torch_lifelong.data.io.write import write_chunks

WIDTH, CHUNK = 10, 500_000


def rows_of(tasks: np.ndarray, seed: int) -> pd.DataFrame:
    """Draw a row for each entry. A task's weights follow from its number alone."""
    distinct, owners = np.unique(tasks, return_inverse=True)
    places = distinct.astype(np.uint64)[:, None] * 100 + np.arange(WIDTH + 1, dtype=np.uint64)
    own = ndtri((row_hashes([places.ravel()]) + 0.5) / 2**64).reshape(places.shape)
    weights = (np.random.default_rng(0).normal(size=WIDTH + 1) + 0.4 * own)[owners]
    random = np.random.default_rng([1, seed])
    x, noise = random.normal(size=(len(tasks), WIDTH)), random.normal(size=len(tasks))
    y = weights[:, 0] + (x * weights[:, 1:]).sum(1) + noise
    return pd.DataFrame(x).add_prefix("x").assign(task=tasks, target=y)


def table(n_tasks: int, n_rows: int, seed: int = 0) -> pd.DataFrame:
    """Return so many rows of each of the first tasks."""
    return rows_of(np.arange(n_tasks).repeat(n_rows), seed)


def write(path: str | Path, n_tasks: int, n_rows: int, shuffled: bool = True) -> None:
    """Write such a table as Parquet, a chunk at a time."""
    tasks = np.arange(n_tasks, dtype=np.int32).repeat(n_rows)
    if shuffled:
        np.random.default_rng(0).shuffle(tasks)
    starts = range(0, len(tasks), CHUNK)
    write_chunks((rows_of(tasks[at : at + CHUNK], at) for at in starts), Path(path))
