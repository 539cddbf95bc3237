"""Small updates of a saved model, with a thousand tasks in it and with a million."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from scripts.benchmarks import linear
from scripts.benchmarks.protocol import configured, print_table, seconds
from torch_lifelong import Model, load

SIZES, N_ROWS = (1_000, 1_000_000), 10
SEEDS = count(1)


def make(learner: str, n_tasks: int, folder: Path, store: bool | None) -> Path:
    """Save a model of so many tasks."""
    linear.write(rows := folder / "rows.parquet", n_tasks, N_ROWS, shuffled=False)
    model = Model(configured(f"learner={learner}")(), "task", "target").learn(rows)
    model.save(path := folder / f"{n_tasks} {store}", store=store)
    return path


def one_more(models: list[Model]) -> np.ndarray:
    """Time new tasks through each model, and through its learner alone, in turns."""
    times = []
    for turn in range(200):
        given, bare = (
            linear.rows_of(np.full(N_ROWS, 10**7 + 2 * turn + i), next(SEEDS)) for i in (0, 1)
        )
        pairs = [(each, each.tasks(bare)[0]) for each in models]
        times.append(
            [(seconds(m.learn, given), seconds(m.learner.learn, task)) for m, task in pairs]
        )
    return np.median(times, 0)


def night(path: Path, n_tasks: int) -> float:
    """Time the opening, the update of 100 known tasks from all over the model, and the saving."""
    random = np.random.default_rng(seed := next(SEEDS))
    table = linear.rows_of(random.choice(n_tasks, 100, replace=False).repeat(N_ROWS), seed)

    def work(table: pd.DataFrame) -> None:
        load(path).learn(table).save(path)

    return seconds(work, table)


def rows(learner: str) -> Iterator[list[str]]:
    """Measure both sizes in turns, and the small one also with a store."""
    cases = [(SIZES[0], None), (SIZES[0], True), (SIZES[1], None)]
    with TemporaryDirectory() as folder:
        paths = [make(learner, size, Path(folder), store) for size, store in cases]
        through, bare = one_more(list(map(load, paths))).T
        turns = [
            [night(path, case[0]) for path, case in zip(paths, cases, strict=True)]
            for _ in range(5)
        ]
    found = {
        "one more task, bare learner": bare,
        "one more task, through `Model`": through,
        "open, update 100 tasks, save": np.median(turns, 0),
    }
    for what, times in found.items():
        yield [
            what,
            *(f"{1e3 * each:.3g}" for each in times),
            f"{times[2] / times[0]:.2f}",
        ]


def main() -> None:
    """Print a table for each learner."""
    header = ["1,000 tasks", "1,000, with a store", "1,000,000", "against 1,000"]
    for learner in ("auto", "hierarchical"):
        print_table([f"`{learner}`, ms", *header], rows(learner))
