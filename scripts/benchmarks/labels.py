"""The labelled rows that ``Model.suggest`` saves on random order, and what it costs to ask."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scripts.benchmarks import panels
from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong import Model
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.data import datasets, streams, synthetic
from torch_lifelong.errors import InputWarning
from torch_lifelong.extractors import Extraction, HuggingFace
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Learner
from torch_lifelong.metrics.comparison import Curves, saving_estimates

SEEDS = range(50)
TABLES = ("language", "radon", "houses", "immunised", "crackers")
ORDERS = ("random", "suggest", "largest first", "second random")


class Problem(NamedTuple):
    """A seed's pool and test rows, the numbers of labels at which to score, and the model."""

    pool: pd.DataFrame
    test: pd.DataFrame
    steps: list[int]
    model: Callable[[], Model]


def halved(table: pd.DataFrame, kind: str, most: int | None, seed: int) -> Problem:
    """Offer half of each task's rows, and measure up to ``most`` labels, or half of the pool."""
    rows = table.sample(frac=1, random_state=seed)
    tasks = rows.groupby("task")["target"]
    is_offered = tasks.cumcount() < tasks.transform("size") // 2
    pool = rows[is_offered].reset_index(drop=True)
    last = most or len(pool) // 2
    steps = [round(last / 1.5**power) for power in range(20, -1, -1) if last / 1.5**power >= 40]
    steps.append(min(2 * last, len(pool)))
    return Problem(
        pool, rows[~is_offered], steps, lambda: Model(Hierarchical(), "task", "target", kind=kind)
    )


@cache
def intents() -> pd.DataFrame:
    """Return Banking77 as one task, with MiniLM's features as its columns."""
    texts = streams.banking77()
    network = Frozen(HuggingFace("sentence-transformers/all-MiniLM-L6-v2", pooling="mean"))
    (x,) = network.features(Inputs(texts["x"]), Extraction()).values()
    return (
        pd.DataFrame(x).add_prefix("x").assign(task="bank", target=texts["y"], split=texts["split"])
    )


def banking(seed: int) -> Problem:
    """Offer a random half of the official training rows, so that seeds differ."""
    pool, test = (
        intents().query(f"split == '{side}'").drop(columns="split") for side in ("train", "test")
    )
    pool = pool.sample(frac=0.5, random_state=seed).reset_index(drop=True)
    make = partial(Model, task="task", target="target", kind="multiclass")
    return Problem(pool, test, [20, 40, 70, 110, 160, 220, 300, 450, 700, 1000, 2000], make)


def quality(model: Model, test: pd.DataFrame) -> float:
    """Return the accuracy for classes, and else minus the mean over tasks of the root loss."""
    found, y = model.predict(test, None), test["target"]
    if model.learner.likelihood.per_class:
        return float((found["prediction"] == y).mean())
    losses = (found["prediction"] - y) ** 2
    if "probability" in found:
        losses = -np.log(found["probability"].where(y == 1, 1 - found["probability"]).clip(1e-4))
    return -float(np.sqrt(losses.groupby(test["task"]).mean()).mean())


def curve(problem: Problem, order: str, seed: int) -> Iterator[float]:
    """Buy labels up to each step, learn all that have been bought afresh, and score."""
    pool, model = problem.pool, problem.model()
    queue = pool.sample(
        frac=1, random_state=np.random.default_rng([seed, order == "second random"])
    )
    if order == "largest first":
        sizes = queue.groupby("task")["task"].transform("size")
        queue = queue.iloc[np.argsort(-sizes.to_numpy(), kind="stable")]
    bought = pool.index[:0]
    for step in problem.steps:
        offer, n = queue.drop(index=bought), step - len(bought)
        if order == "suggest" and n < len(offer):
            offer = model.suggest(offer.drop(columns="target"), n, level="rows")
        bought = bought.append(offer.index[:n])
        model = problem.model().learn(pool.loc[bought], repeats=True)
        yield quality(model, problem.test)


def savings(
    problem: Callable[[int], Problem], seeds: Iterable[int], ranges: Iterable[int | None]
) -> Iterator[list[str]]:
    """Yield the saving of each order, over the first so many labels."""
    curves: dict[str, list[list[float]]] = {order: [] for order in ORDERS}
    for seed in seeds:
        own = problem(seed)
        for order in ORDERS:
            is_idle = order == "largest first" and own.pool["task"].nunique() == 1
            curves[order].append(curves["random"][-1] if is_idle else list(curve(own, order, seed)))
    steps = np.array(own.steps)
    found = {
        order: Curves(np.array(each), np.tile(steps, (len(each), 1)))
        for order, each in curves.items()
    }
    for last in ranges:
        last = last or own.steps[-2]
        estimates = (
            saving_estimates(steps, found[order], found["random"], steps[0], last)[0]
            for order in ORDERS[1:]
        )
        yield [
            f"{steps[0]} to {last:,}",
            *("{:.0f} ({:.0f} to {:.0f})".format(*100 * np.array(each)) for each in estimates),
        ]


def problems() -> dict[str, tuple[Callable[[int], Problem], tuple[int | None, ...]]]:
    """Return each set, and the numbers of labels up to which it is measured."""
    tables = {each.name: each for each in panels.prepared()}
    return {
        "Schools": (partial(halved, datasets.schools(), "regression", None), (None,)),
        "Banking77, with MiniLM": (banking, (300, 1000)),
        "Landmine": (partial(halved, datasets.landmine(), "binary", 300), (None,)),
        **{
            f"`{name}`": (
                partial(halved, tables[name].rows.drop(columns="split"), tables[name].kind, 200),
                (None,),
            )
            for name in TABLES
        },
    }


def cost(make: Callable[[], Learner[Any]], n_tasks: int) -> list[object]:
    """Time the choice of 200 among 100,000 rows, and their prediction, in turns."""
    table = synthetic.related(n_tasks=n_tasks, n_rows=30 + 100_000 // n_tasks).table()
    is_labelled = table.groupby("task").cumcount() < 30
    model, pool = Model(make()).learn(table[is_labelled]), table[~is_labelled].drop(columns="y")
    works = partial(model.suggest, pool, 200, level="rows"), partial(model.predict, pool)
    ours, theirs = np.array([[seconds(work) for work in works] for _ in range(6)])[1:].T
    times = (f"{np.median(each):.2f}" for each in (ours, theirs))
    return [f"`{make.__name__.lower()}`", f"{n_tasks:,}", *times, spread(ours / theirs)]


def main() -> None:
    """Print the tables."""
    warnings.simplefilter("ignore", InputWarning)
    rows = (
        [name, *row]
        for name, (make, ranges) in problems().items()
        for row in savings(make, SEEDS[:20] if make is banking else SEEDS, ranges)
    )
    print_table(["% of rows saved", "labels", "`suggest`", *ORDERS[2:]], rows)
    print_table(
        ["learner", "tasks", "`suggest`, s", "`predict`, s", "ratio"],
        (cost(make, n) for make in (Auto, Hierarchical, ELLA) for n in (100, 1000)),
    )
