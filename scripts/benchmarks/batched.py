"""Test scores of batched, streamed and sharded learning, against one task at a time."""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
from dask.distributed import Client

from scripts.benchmarks.protocol import COLUMNS, configured, final_score, print_table, split
from scripts.benchmarks.workers import LOCAL
from torch_lifelong import Model
from torch_lifelong.data.large import chunks, local

LEARNERS, WAYS = ("hierarchical", "ella"), ("batched", "streamed", "sharded")


def scores(name: str, column: str, seed: int, path: Path) -> list[float]:
    """Return the score one by one, and in each of the other ways, on the same training rows."""
    make = configured(f"learner={name}")
    data = split(make(), column, seed)
    train, test = (data.rows.take(each) for each in data.positions)
    shuffled = train.sample(frac=1, random_state=seed, ignore_index=True)
    shuffled.to_parquet(path)

    def score(table: object, **options: int) -> float:
        model = Model(make(), "task", "target").learn(table, **options)
        return final_score(model.learner, model.tasks(test))

    with (
        patch.object(chunks, "CHUNK_CELLS", train.size // 8),
        patch.object(local, "PIECE_CELLS", train.size // 4),
    ):
        streamed = score(path)
    return [score(train, batch_tasks=1), score(train), streamed, score(dd.from_pandas(shuffled, 4))]


def row(name: str, column: str, path: Path) -> list[str]:
    """Average five seeds."""
    single, *others = np.mean([scores(name, column, seed, path) for seed in range(5)], 0)
    return [f"`{name}`", column, f"{single:.4g}", *(f"{each / single - 1:+.2%}" for each in others)]


def main() -> None:
    """Print the table."""
    with (
        TemporaryDirectory() as folder,
        Client(n_workers=2, processes=False, protocol="tcp", **LOCAL),
    ):
        path = Path(folder, "t.parquet")
        rows = (row(name, column, path) for name in LEARNERS for column in COLUMNS)
        print_table(["", "", "one by one", *WAYS], rows)
