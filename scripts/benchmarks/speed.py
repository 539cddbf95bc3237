"""Learning and predicting through ``Model``, against LightGBM."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor

from scripts.benchmarks import linear
from scripts.benchmarks.protocol import configured, print_table, seconds, spread
from torch_lifelong import Model
from torch_lifelong.data import datasets

LEARNERS = ("auto", "hierarchical", "ella", "isolated", "pooled")
COMPARED = LEARNERS[:2]


def features(table: pd.DataFrame) -> pd.DataFrame:
    """Return what LightGBM reads, with the task as a category."""
    return table.drop(columns="target").astype({"task": "category"})


def boosted(x: pd.DataFrame, y: pd.Series) -> Any:
    """Fit 100 trees, with all else as by default."""
    make = LGBMClassifier if y.head(1000).nunique() <= 2 else LGBMRegressor
    return make(n_estimators=100, n_jobs=1, verbose=-1).fit(x, y)


def learned(name: str, table: pd.DataFrame) -> Model:
    """Learn a table from nothing."""
    return Model(configured(f"learner={name}")(), "task", "target").learn(table)


def row(
    what: str, theirs: Callable[[], Any], ours: dict[str, Callable[[], Any]], turns: int
) -> list[str]:
    """Time all in turns."""
    times = {name: [] for name in ("LightGBM", *ours)}
    for _ in range(turns):
        for name, work in {"LightGBM": theirs, **ours}.items():
            times[name].append(seconds(work))
    ratios = [np.divide(times[name], times["LightGBM"]) for name in COMPARED]
    medians = [f"{np.median(each):.3g}" for each in times.values()]
    return [what, *medians, *(spread(ratio, 2) for ratio in ratios)]


def rows() -> Iterator[list[str]]:
    """Measure each case."""
    large = linear.table(10_000, 100)
    tables = {"Schools": datasets.schools(), "Landmine": datasets.landmine()}
    for name in LEARNERS:  # which loads what each needs
        learned(name, large[:5000])
    for what, table in (tables | {"10,000 tasks of 100 rows": large}).items():
        makers = {name: configured(f"learner={name}") for name in LEARNERS}
        ours = {
            name: lambda make=make, table=table: Model(make(), "task", "target").learn(table)
            for name, make in makers.items()
        }
        theirs = partial(boosted, features(table), table["target"])
        yield row(f"learn {what}", theirs, ours, 3 if table is large else 7)
    asked = linear.table(10_000, 10, seed=1).sample(frac=1, random_state=0)
    ours = {name: partial(learned(name, large).predict, asked) for name in LEARNERS}
    theirs = partial(boosted(features(large), large["target"]).predict, features(asked))
    yield row("predict 100,000 rows of those tasks, the first time", theirs, ours, 1)
    yield row("predict them again", theirs, ours, 5)


def main() -> None:
    """Print the table."""
    names = [f"`{name}`" for name in LEARNERS]
    ratios = [f"`{name}` over LightGBM" for name in COMPARED]
    print_table(["seconds", "LightGBM", *names, *ratios], rows())
