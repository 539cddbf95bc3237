"""The error on Schools against the rows learned of each school, which the README plots."""

from pathlib import Path

import numpy as np

from scripts.benchmarks.protocol import configured, final_score, print_table
from torch_lifelong import Model
from torch_lifelong.data import datasets
from torch_lifelong.report import plots
from torch_lifelong.runs.data import split
from torch_lifelong.testing.fixtures import taught

SIZES = (3, 5, 10, 20, 40)
LEARNERS = {
    "auto": "torch_lifelong",
    "isolated": "each school alone",
    "pooled": "one model for all",
}
PICTURE = Path(__file__).parents[2] / "docs" / "rows.svg"


def error(name: str, n_rows: int) -> float:
    """Return the mean test error over five seeds."""
    make, table, scores = configured(f"learner={name}"), datasets.schools(), []
    for seed in range(5):
        model = Model(make(), "task", "target")
        data = split(model, table, test_fraction=0.5, max_rows=n_rows, shuffle=True, seed=seed)
        scores.append(final_score(taught(make(), data.train), data.test))
    return float(np.mean(scores))


def main() -> None:
    """Print the table, and draw it."""
    errors = {name: [error(name, size) for size in SIZES] for name in LEARNERS}
    rows = ([f"`{name}`", *(f"{each:.2f}" for each in own)] for name, own in errors.items())
    print_table(["RMSE, with at most this many rows", *map(str, SIZES)], rows)
    with plots.drawing(2.8) as axes:
        for name, label in LEARNERS.items():
            axes.semilogx(SIZES, errors[name], marker="o", label=label)
        axes.set_xticks(SIZES, map(str, SIZES))
        axes.set_xticks([], minor=True)
        axes.set(
            xlabel="pupils learned from each of 139 schools", ylabel="error in exam score (RMSE)"
        )
        PICTURE.write_text(plots.svg(axes))
