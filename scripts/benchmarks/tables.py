"""The default learner on grouped public tables, against peers fitted on all rows at once."""

import time
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import gmean

from scripts.benchmarks import panels
from scripts.benchmarks.panels import Panel
from scripts.benchmarks.peer_cache import errors, peer_errors
from scripts.benchmarks.peer_panels import HARD_PEERS, PEERS, Peers, Predict, boosted_trees
from scripts.benchmarks.protocol import print_table
from torch_lifelong import Model
from torch_lifelong.errors import InputWarning


def learned(panel: Panel, n_pieces: int = 1, first: int = 0) -> Model:
    """Learn the training rows in pieces: in order of time for a forecast, and else at random.

    The pieces are of one size, unless the ``first`` is to have so many rows.
    """
    roles = {role: getattr(panel, role) for role in ("kind", "time", "parent", "exposure")}
    model, rows = Model(task="task", target="target", **roles), panel.part("train")
    if n_pieces > 1:
        rows = rows.sample(frac=1, random_state=0)
        rows = rows.sort_values(panel.time, kind="stable") if panel.forecast else rows
    rest = np.array_split(np.arange(first, len(rows)), n_pieces - bool(first))
    for piece in [np.arange(first)] * bool(first) + rest:
        model.learn(rows.iloc[piece])
    return model


def predictor(model: Model, classes: Sequence[str] = ()) -> Predict:
    """Return the function for a model's means, or for its probabilities of these classes."""

    def predict(rows: pd.DataFrame) -> np.ndarray:
        if classes:
            columns = [f"probability_{label}" for label in classes]
            found = model.predict(rows, probabilities=True)
            return found.reindex(columns=columns, fill_value=0).to_numpy(float)
        found = model.predict(rows)
        return found.get("probability", found["prediction"]).to_numpy(float)

    return predict


def measured(panel: Panel, peers: Peers) -> dict[str, float]:
    """Run us and LightGBM on one table, and compare with the best of all peers."""
    start, model = time.process_time(), learned(panel)
    ours = errors(panel, predictor(model, panel.classes if panel.kind == "multiclass" else ()))
    middle = time.process_time()
    lightgbm = errors(panel, boosted_trees(panel))
    end = time.process_time()
    known, new = np.array(ours) / np.nanmin([lightgbm, *peer_errors(panel, peers).values()], axis=0)
    test = panel.part("test")
    ends = model.predict(test)
    covered = (
        test["target"].between(ends["lower"], ends["upper"]).mean() if "lower" in ends else np.nan
    )
    return {
        "known": known,
        "new": new,
        "covered": covered,
        "seconds": middle - start,
        "cost": (middle - start) / (end - middle),
    }


def print_each(tables: list[Panel], peers: Peers) -> list[dict[str, float]]:
    """Print a row for each table, and return their figures."""
    figures = []

    def row(panel: Panel) -> list[str]:
        figures.append(each := measured(panel, peers))
        covered = "" if np.isnan(each["covered"]) else f"{each['covered']:.0%}"
        known, new, cost = (f"{each[key]:.2f}" for key in ("known", "new", "cost"))
        kind = panel.kind + ", forecast" * panel.forecast
        return [f"`{panel.name}`", kind, known, new, covered, f"{each['seconds']:.1f}", cost]

    header = ["table", "kind", "known tasks", "new tasks", "90% intervals cover"]
    print_table([*header, "CPU, s", "over LightGBM's"], map(row, tables))
    return figures


def summary(figures: list[dict[str, float]]) -> dict[str, str]:
    """Return the figures over a set of tables."""
    table = pd.DataFrame(figures)
    covered = table["covered"].dropna()
    return {
        "known tasks, geometric mean": f"{gmean(table['known']):.3f}",
        "the worst table": f"{table['known'].max():.2f}",
        "new tasks, geometric mean": f"{gmean(table['new']):.3f}",
        "coverage from 85 to 95%": f"{covered.between(0.85, 0.95).sum()} of {len(covered)}",
        "CPU time over tuned LightGBM's, geometric mean": f"{gmean(table['cost']):.2f}",
    }


def main() -> None:
    """Print the ordinary and the harder tables one by one, and then both sets as a whole."""
    warnings.simplefilter("ignore", InputWarning)
    tables = panels.prepared()
    learned(min(tables, key=lambda panel: len(panel.rows)))  # Loading libraries is not timed.
    ordinary = print_each(tables, PEERS)
    harder = print_each(panels.prepared("hard_tables"), HARD_PEERS)
    header = ["", f"{len(ordinary)} ordinary tables", f"{len(harder)} harder ones"]
    first, second = summary(ordinary), summary(harder)
    print_table(header, zip(first, first.values(), second.values(), strict=True))
