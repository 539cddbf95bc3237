"""The default learner on grouped public tables, against three peers fitted on all rows at once."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from gpboost.basic import GPBoostError
from scipy.stats import gmean

from scripts.benchmarks import panels
from scripts.benchmarks.panels import Panel
from scripts.benchmarks.peer_panels import PEERS, Predict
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


def predictor(model: Model) -> Predict:
    """Return the function for a model's means."""

    def predict(rows: pd.DataFrame) -> np.ndarray:
        found = model.predict(rows)
        return found.get("probability", found["prediction"]).to_numpy(float)

    return predict


def errors(panel: Panel, fit: Callable[[Panel], Predict]) -> list[float]:
    """Return the errors on known and on new tasks, and the CPU seconds to fit and predict."""
    start, predict = time.process_time(), fit(panel)
    found = [panel.error(split, predict(panel.part(split))) for split in ("test", "new")]
    return [*found, time.process_time() - start]


def measured(panel: Panel) -> dict[str, float]:
    """Run us and the peers on one table."""
    models: list[Model] = []
    ours = errors(panel, lambda each: models.append(learned(each)) or predictor(models[0]))
    peers = {}
    for name, fit in PEERS.items():
        with suppress(GPBoostError):  # its mode search fails on large counts
            peers[name] = errors(panel, fit)
    known, new, _ = np.array(ours) / np.nanmin(list(peers.values()), axis=0)
    test = panel.part("test")
    ends = models[0].predict(test)
    covered = (
        test["target"].between(ends["lower"], ends["upper"]).mean() if "lower" in ends else np.nan
    )
    return {
        "known": known,
        "new": new,
        "covered": covered,
        "seconds": ours[2],
        "theirs": peers["LightGBM"][2],
    }


def rows_of(tables: list[Panel], found: list[dict[str, float]]) -> Iterator[list[str]]:
    """Yield a row for each table, and keep its figures in ``found``."""
    for panel in tables:
        found.append(each := measured(panel))
        covered = "" if np.isnan(each["covered"]) else f"{each['covered']:.0%}"
        figures = [f"{each[key]:.2f}" for key in ("known", "new")]
        kind = panel.kind + ", forecast" * panel.forecast
        yield [f"`{panel.name}`", kind, *figures, covered, f"{each['seconds']:.1f}"]


def summary(found: list[dict[str, float]]) -> list[str]:
    """Return the figures over a set of tables."""
    table = pd.DataFrame(found)
    covered = table["covered"].dropna()
    return [
        f"{gmean(table['known']):.3f}",
        f"{table['known'].max():.2f}",
        f"{gmean(table['new']):.3f}",
        f"{covered.between(0.85, 0.95).sum()} of {len(covered)}",
        f"{table['seconds'].sum() / table['theirs'].sum():.1f}",
    ]


def main() -> None:
    """Print the twenty tables one by one, and then both sets as a whole."""
    warnings.simplefilter("ignore", InputWarning)
    first: list[dict[str, float]] = []
    header = ["table", "kind", "known tasks", "new tasks", "90% intervals cover", "CPU, s"]
    print_table(header, rows_of(panels.prepared(), first))
    more = list(map(measured, panels.more()))
    names = ["known tasks, geometric mean", "the worst table", "new tasks, geometric mean"]
    names += ["coverage from 85 to 95%", "CPU time over LightGBM's"]
    header = ["", f"these {len(first)}", f"{len(more)} more"]
    print_table(header, zip(names, summary(first), summary(more), strict=True))
