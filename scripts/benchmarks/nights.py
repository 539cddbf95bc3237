"""A model that is fed every night: its error after many small tables, and the cost of a night."""

import warnings
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from scripts.benchmarks import panels
from scripts.benchmarks.pieces import in_pieces
from scripts.benchmarks.protocol import print_table, seconds
from torch_lifelong import Model, load
from torch_lifelong.errors import InputWarning

TABLES = ("texas_housing", "cigarettes", "police_searches")
N_TASKS, N_NIGHTS, PERIOD = 4, 1000, 200


def nights() -> Iterator[pd.DataFrame]:
    """Yield each day's sales of some shops, which drift and have a weekly cycle."""
    random = np.random.default_rng(0)
    levels = random.normal(20, 3, N_TASKS)
    for day in pd.date_range("2020-01-01", periods=N_NIGHTS):
        levels, price = levels + random.normal(0, 0.1, N_TASKS), random.uniform(1, 3, N_TASKS)
        y = levels + 3 * (day.dayofweek > 4) - 2 * price + random.normal(size=N_TASKS)
        yield pd.DataFrame({"task": range(N_TASKS), "day": day, "price": price, "y": y})


def costs() -> Iterator[list[str]]:
    """Yield the mean time of a night in each period, and that of saving and loading at its end."""
    model, total = Model(time="day", key="day"), 0.0
    for count, rows in enumerate(nights(), 1):
        total += (seconds(model.check, rows) if count > 1 else 0) + seconds(model.learn, rows)
        if count % PERIOD == 0:
            with TemporaryDirectory() as folder:
                files = seconds(model.save, folder) + seconds(load, folder)
            yield [f"{count - PERIOD + 1} to {count:,}", f"{total / PERIOD:.2f}", f"{files:.2f}"]
            total = 0


def main() -> None:
    """Print the tables."""
    warnings.simplefilter("ignore", InputWarning)
    chosen = (panel for panel in panels.prepared() if panel.name in TABLES)
    ratios = ([f"`{each.name}`", f"{in_pieces(each, 100, 10):.3f}"] for each in chosen)
    print_table(["table", "100 pieces over one call"], ratios)
    print_table(["nights", "a night, s", "saving and loading, s"], costs())
