"""A check of new rows against a model that has not learned them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.data.encoder import TableEncoder
from torch_lifelong.data.table import Table
from torch_lifelong.data.target import Target

# The interval from which a row's standard deviation is read.
LEVEL = 0.9
# A number is far from so many of those on, and a class if it had less than this probability.
FAR, UNLIKELY = 5.0, 0.005
# A finding must be beyond chance at this level, over all tasks or columns, and be this large.
SIGNIFICANCE, GROWTH, SHIFT, SHARE = 0.01, 1.5, 1.0, 0.25
# For each feature, the number, mean and summed squares of its values, or the counts of its levels.
Statistics = dict[str, Any]


@dataclass(frozen=True)
class Check:
    """What ``Model.check`` found.

    Attributes:
        rows: Each row's ``task`` and ``target``, its prediction, and whether it ``is_far``.
        columns: Those that moved, with their mean or a level's share ``before`` and ``now``.
        tasks: Those whose ``error`` is well above what was ``expected``: an RMSE, or for classes
            the share that is wrong.
        kind: Of the target, as the model then took it.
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


def checked(
    encoder: TableEncoder, before: Statistics, rows: Table, predictions: pd.DataFrame
) -> Check:
    """Set rows against their predictions, and their columns against the learned ones."""
    found = outcomes(encoder.target, rows, predictions)
    judge = _of_classes if encoder.target.likelihood.has_classes else _of_numbers
    found["is_far"], tasks = judge(found, encoder.target)
    grown = (tasks["chance"] < SIGNIFICANCE / len(tasks)) & (
        tasks["error"] > GROWTH * tasks["expected"]
    )
    tasks = tasks[grown].sort_values("chance").drop(columns="chance").reset_index()
    return Check(found, _moved(before, statistics(encoder, rows)), tasks, encoder.target.kind)


def _of_numbers(rows: pd.DataFrame, target: Target) -> tuple[pd.Series, pd.DataFrame]:
    errors = rows["target"] - rows["prediction"]
    if "lower" in rows:
        reach = (rows["upper"].where(errors > 0, rows["lower"]) - rows["prediction"]).abs()
        # An end may be cut off at 0, or rounded to a count.
        reach = reach.clip(lower=(rows["upper"] - rows["lower"]) / 4)
        std = (reach / stats.norm.ppf((1 + LEVEL) / 2)).clip(lower=0.5 * (target.kind == "count"))
    else:
        std = pd.Series(errors.abs().median() / stats.norm.ppf(0.75), rows.index)
    sizes = (errors / std.clip(lower=1e-9 * rows["target"].abs().max())).abs().fillna(0)
    # One far row does not make a task's errors grow.
    parts = {"error": errors**2, "expected": std**2, "chance": sizes.clip(upper=3) ** 2}
    groups = pd.DataFrame(parts).groupby(rows["task"].to_numpy(), sort=False)
    tasks = np.sqrt(groups[["error", "expected"]].mean()).rename_axis("task")
    chance = stats.chi2.sf(groups["chance"].sum(), groups.size()) if "lower" in rows else 1.0
    return sizes > FAR, tasks.assign(rows=groups.size(), chance=chance)


def _of_classes(rows: pd.DataFrame, target: Target) -> tuple[pd.Series, pd.DataFrame]:
    sure, wrong = rows["probability"], rows["prediction"] != rows["target"]
    doubt = 1 - sure if target.likelihood.per_class else np.minimum(sure, 1 - sure)
    parts = pd.DataFrame({"error": wrong.astype(float), "expected": doubt})
    groups = parts.groupby(rows["task"].to_numpy(), sort=False)
    tasks, n = groups.mean().rename_axis("task"), groups.size()
    chance = stats.binom.sf(groups["error"].sum() - 1, n, tasks["expected"])
    return wrong & (doubt < UNLIKELY), tasks.assign(rows=n, chance=chance)


def statistics(encoder: TableEncoder, rows: Table, before: Statistics | None = None) -> Statistics:
    """Describe the features other than times and keys, together with what was seen before."""
    found, clocks = dict(before or {}), (encoder.time, *(encoder.key.names if encoder.key else ()))
    for feature in encoder.features:
        if feature.type not in ("number", "category") or feature.name in clocks:
            continue
        values = pd.Series(feature.values(rows.column(feature.name), rows.locale)).dropna()
        if feature.type == "category":
            counts, old = values.value_counts(), found.get(feature.name, {})
            found[feature.name] = {
                level: old.get(level, 0) + int(counts.get(level, 0)) for level in feature.levels
            }
        elif len(values):
            low, high = values.quantile([0.1, 0.9])
            if high > low:  # so that one slip does not blind the check for good
                values = values.clip(low - 10 * (high - low), high + 10 * (high - low))
            n, mean, squares = found.get(feature.name, (0, 0.0, 0.0))
            step, share = float(values.mean()) - mean, len(values) / (n + len(values))
            squares += float(values.var(ddof=0)) * len(values) + step**2 * n * share
            found[feature.name] = (n + len(values), mean + step * share, squares)
    return found


def _moved(before: Statistics, now: Statistics) -> pd.DataFrame:
    found, needed = [], stats.norm.isf(SIGNIFICANCE / 10 / max(len(now), 1))
    for name in (each for each in now if each in before):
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
            found.append((name, old, new))
    return pd.DataFrame(found, columns=["column", "before", "now"])
