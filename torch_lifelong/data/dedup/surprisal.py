"""How unlikely it is that a new row equals an earlier row by chance, in nats (-log probability).

Every estimate is cautious, which means low. Features may be a fixed design that repeats in every
table, so those that look like measurements are kept apart from the others.
"""

import math
from collections.abc import Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.hashing import row_hashes

MEASURED_SHARE = 0.8  # A column looks like measurements if this share of its values are distinct.
MOST_COLUMNS = 20  # More measured columns than this would add nothing to the evidence but its cost.
MOST_ORDER_NATS = 2.0  # A row's place in the order counts for this much at most.
HASHED_DIGITS = 7  # Rows are hashed in single precision, which holds about this many digits.


class Surprisal(NamedTuple):
    """For each new row, the nats in its agreeing with one given earlier row of its task.

    Attributes:
        target: That their targets are equal.
        features: That their measured features are, counting those that vary within the task here.
        all_features: The same, counting also the features that do not vary within the task here.
        levels: That their other features are, by the frequency of their values in the task.
        anywhere: That its target is found among the new rows that have its features.
        in_order: That their targets are equal, given that the rows before them are.
        times: Each row's time or date, if there is one.
    """

    target: np.ndarray
    features: np.ndarray
    all_features: np.ndarray
    levels: np.ndarray
    anywhere: np.ndarray
    in_order: np.ndarray
    times: np.ndarray | None

    def select(self, rows: np.ndarray) -> "Surprisal":
        """Return the marked rows."""
        *nats, times = self
        return Surprisal._make(
            [*(part[rows] for part in nats), times if times is None else times[rows]]
        )


def surprisal(
    tasks: np.ndarray,
    features: Sequence[np.ndarray],
    target: np.ndarray,
    times: np.ndarray | None = None,
    inputs: np.ndarray | float = 0.0,
) -> Surprisal:
    """Estimate the surprisal of a table's rows from the table itself.

    Args:
        tasks: A hash of each row's task.
        features: The columns other than the target and the time, as floats or as objects.
        target: As floats or as objects.
        times: Numbers that order the rows in time.
        inputs: The nats in each row's image or text.
    """
    n_rows = _counts(tasks)
    # The frequency of the row's target in its task, smoothed toward that in the whole table.
    share = (_counts(tasks, target) + _counts(target) / len(tasks)) / (n_rows + 1)
    of_target = -np.log(share)
    if _looks_measured(target):
        of_target = np.maximum(of_target, _digit_nats(target, tasks))
    varying, of_all = np.zeros((2, len(tasks))) + inputs
    levels, is_measured = np.zeros(len(tasks)), list(map(_looks_measured, features))
    for column in islice(compress(features, is_measured), MOST_COLUMNS):
        of_all += (nats := _digit_nats(column, tasks))
        varying += nats * (_counts(tasks, column) < n_rows)
    for column in islice(compress(features, np.logical_not(is_measured)), MOST_COLUMNS):
        levels -= np.log(_counts(tasks, column) / n_rows)
    untimed = row_hashes([tasks, *features])
    moments = [] if times is None else [pd.factorize(times)[0].astype(np.uint64)]
    n_alike = _counts(untimed, *moments)
    anywhere = (of_target - np.log(n_alike)).clip(0)
    # Given the task's previous target, a sorted or alternating target holds no surprise.
    previous = pd.Series(pd.factorize(target)[0]).groupby(tasks).shift(fill_value=-1)
    chance = _counts(target) / len(tasks)
    for context in (tasks, untimed, row_hashes([untimed, previous.to_numpy(float)])):
        chance = (_counts(context, target) - 1 + chance) / _counts(context)
    in_order = np.maximum(anywhere, -np.log(chance).clip(min=-MOST_ORDER_NATS))
    return Surprisal(of_target, varying, of_all, levels, anywhere, in_order, times)


def _counts(*columns: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows that have the same values in these columns."""
    codes, _ = pd.factorize(row_hashes(columns))
    return np.bincount(codes)[codes]


def _looks_measured(column: np.ndarray) -> bool:
    """Tell whether a column's values mostly differ, and are not the even steps of a grid."""
    distinct = pd.unique(column)
    if len(distinct) < MEASURED_SHARE * len(column):
        return False
    if column.dtype == object or len(distinct) < 4:
        return True
    steps = np.diff(np.sort(distinct[np.isfinite(distinct)]))
    return len(steps) > 0 and not np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def _digit_nats(column: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Return the nats in each value's digits, but for the first and any that its task shares."""
    if column.dtype == object:
        return np.full(len(column), math.log(len(column)))
    is_number = np.isfinite(column) & (column != 0)
    sizes = np.abs(np.where(is_number, column, 1.0))
    scaled = sizes / 10.0 ** np.floor(np.log10(sizes))
    n_digits = np.zeros(len(column))
    for place in range(HASHED_DIGITS):
        n_digits += np.abs(scaled - scaled.round(place)) > 1.2e-7 * scaled
    by_task = pd.Series(column).where(np.isfinite(column)).groupby(tasks)
    std = by_task.transform("std").where(by_task.transform("count") >= 5).to_numpy()
    with np.errstate(divide="ignore"):
        shared_nats = np.nan_to_num(np.log(sizes / (10 * std))).clip(0)
    return ((n_digits - 0.5) * math.log(10) - shared_nats).clip(0)
