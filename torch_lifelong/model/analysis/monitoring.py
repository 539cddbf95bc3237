"""A check of new rows against a model that has not learned them."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.data.encode.statistics import Statistics, describe
from torch_lifelong.data.encode.target import Target
from torch_lifelong.data.table import Table
from torch_lifelong.model.pipeline import Pipeline
from torch_lifelong.notices import collecting_notices

# The coverage of the interval from which a row's standard deviation is worked out.
LEVEL = 0.9
# Flag errors above FAR_STD standard deviations, and classes of a probability below UNLIKELY.
FAR_STD, UNLIKELY = 5.0, 0.005
# A finding must be significant at this level, allowing for the number of tasks or columns.
SIGNIFICANCE = 0.01
# It must also be large: the ratio of a task's error to the expected one, the shift of a mean in
# standard deviations, or the change in a level's share of the rows.
GROWTH, SHIFT, SHARE = 1.5, 1.0, 0.25


@dataclass(frozen=True)
class Check:
    """What ``Model.check`` found.

    Attributes:
        rows: Each row's ``task`` and ``target``, its prediction, and whether it ``is_far``.
        columns: The columns that moved, with a mean or a level's share ``before`` and ``now``.
        tasks: The tasks whose ``error`` is well above the ``expected``: an RMSE, or for classes
            the share that is wrong.
        kind: The kind of the target at the time of the check.
    """

    rows: pd.DataFrame
    columns: pd.DataFrame
    tasks: pd.DataFrame
    kind: Kind


def outcomes(target: Target, rows: Table, predictions: pd.DataFrame) -> pd.DataFrame:
    """Put each row's task and target before its predictions."""
    known = {"task": rows.names.to_numpy(), "target": target.opened().read(rows).to_numpy()}
    return pd.DataFrame(
        known | {key: each.to_numpy() for key, each in predictions.items()}, rows.rows.index
    )


def check(pipeline: Pipeline, rows: Table) -> Check:
    """Compare rows with their predictions, and their columns with those that were learned."""
    encoder = pipeline.encoding
    assert encoder is not None
    with collecting_notices():  # Learning the rows would give the same notices.
        checked = outcomes(encoder.target, rows, pipeline.predict_for_scoring(rows, level=LEVEL))
    judge = _of_classes if encoder.target.likelihood.has_classes else _of_numbers
    checked["is_far"], tasks = judge(checked, encoder.target)
    is_significant = tasks["chance"] < SIGNIFICANCE / len(tasks)
    tasks = tasks[is_significant & (tasks["error"] > GROWTH * tasks["expected"])]
    tasks = tasks.sort_values("chance").drop(columns="chance").reset_index()
    columns = _moved(pipeline.statistics, describe(encoder, rows))
    return Check(checked, columns, tasks, encoder.target.kind)


def _of_numbers(rows: pd.DataFrame, target: Target) -> tuple[pd.Series, pd.DataFrame]:
    errors = rows["target"] - rows["prediction"]
    if "lower" in rows:
        reach = (rows["upper"].where(errors > 0, rows["lower"]) - rows["prediction"]).abs()
        # An end may be cut off at 0, or rounded to a count.
        reach = reach.clip(lower=(rows["upper"] - rows["lower"]) / 4)
        if target.scale:  # Going inward to a step has cost an end half a step, on average.
            reach += target.scale.spacing / 2
        std = (reach / scipy.stats.norm.ppf((1 + LEVEL) / 2)).clip(
            lower=0.5 * (target.kind == "count")
        )
    else:
        std = pd.Series(errors.abs().median() / scipy.stats.norm.ppf(0.75), rows.index)
    sizes = (errors / std.clip(lower=1e-9 * rows["target"].abs().max())).abs().fillna(0)
    # Clip the errors, so that one outlier does not flag its whole task.
    parts = {"error": errors**2, "expected": std**2, "chance": sizes.clip(upper=3) ** 2}
    groups = pd.DataFrame(parts).groupby(rows["task"].to_numpy(), sort=False)
    tasks = np.sqrt(groups[["error", "expected"]].mean()).rename_axis("task")
    chance = scipy.stats.chi2.sf(groups["chance"].sum(), groups.size()) if "lower" in rows else 1.0
    return sizes > FAR_STD, tasks.assign(rows=groups.size(), chance=chance)


def _of_classes(rows: pd.DataFrame, target: Target) -> tuple[pd.Series, pd.DataFrame]:
    sure, wrong = rows["probability"], rows["prediction"] != rows["target"]
    doubt = 1 - sure if target.likelihood.per_class else np.minimum(sure, 1 - sure)
    parts = pd.DataFrame({"error": wrong.astype(float), "expected": doubt})
    groups = parts.groupby(rows["task"].to_numpy(), sort=False)
    tasks, n = groups.mean().rename_axis("task"), groups.size()
    chance = scipy.stats.binom.sf(groups["error"].sum() - 1, n, tasks["expected"])
    return wrong & (doubt < UNLIKELY), tasks.assign(rows=n, chance=chance)


def _moved(before: Statistics, now: Statistics) -> pd.DataFrame:
    moved = []
    needed = scipy.stats.norm.isf(SIGNIFICANCE / 10 / max(len(now), 1))
    for name in filter(before.__contains__, now):
        if isinstance(now[name], dict):
            counts = pd.DataFrame({"before": before[name], "now": now[name]}).fillna(0)
            (n, m), shares = counts.sum().clip(lower=1), counts / counts.sum().clip(lower=1)
            level = (shares["now"] - shares["before"]).abs().idxmax()
            (old, new), least, std = shares.loc[level], SHARE, 0.5
            name = f"{name} = {level or '(empty)'}"
        else:
            (n, old, squares), (m, new, _) = before[name], now[name]
            std = math.sqrt(squares / n) + 1e-9 * abs(old)
            least = SHIFT * std
        if abs(new - old) > max(least, needed * std * math.sqrt(1 / n + 1 / m)):
            moved.append((name, old, new))
    return pd.DataFrame(moved, columns=["column", "before", "now"])
