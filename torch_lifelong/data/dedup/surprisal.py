"""How unlikely it is that a new row equals an earlier row by chance, in nats (-log probability).

Features may be a fixed design that repeats in every table. So they count only where they look like
measurements. Otherwise the surprisal is that of the target, given the features.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.hashing import counts_in, row_hashes

UNIQUE_TIME_NATS = 3.0  # The surprisal added when no task has two rows at the same time.
MEASURED_SHARE = 0.8  # A column looks like measurements if this share of its values are distinct.


def surprisal(
    names: np.ndarray, features: Sequence[np.ndarray], target: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """Return a cautious (low) estimate of the surprisal of each row being repeated by chance."""
    tasks = row_hashes([names])
    n_rows = _counts(tasks)
    # The frequency of the row's target in its task, smoothed toward that in the whole table.
    share = (_counts(tasks, target) + _counts(target) / len(tasks)) / (n_rows + 1)
    of_target = np.maximum(-np.log(share), _digit_nats(target)) - np.log(_counts(tasks, *features))
    of_features = sum(_digit_nats(x) * (_counts(tasks, x) < n_rows) for x in features)
    nats = of_target.clip(0) + np.clip(of_features - np.log(n_rows), 0, None)
    if times is not None and (_counts(tasks, times) == 1).all():
        nats += UNIQUE_TIME_NATS
    return nats


def _counts(*columns: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows that have the same values in these columns."""
    hashes = row_hashes(columns)
    return counts_in(hashes, hashes)


def _digit_nats(column: np.ndarray) -> np.ndarray:
    """Return the nats in each value's digits after the first, if the column looks measured."""
    if len(pd.unique(column)) < MEASURED_SHARE * len(column):
        return np.zeros(len(column))
    if column.dtype == object:
        return np.full(len(column), math.log(len(column)))
    sizes = np.abs(np.where(np.isfinite(column) & (column != 0), column, 1.0))
    scaled = (sizes / 10.0 ** np.floor(np.log10(sizes)))[:, None] * 10.0 ** np.arange(5)
    n_digits = (np.abs(scaled - scaled.round()) > 1e-7 * scaled).sum(1)
    return (n_digits - 0.5).clip(0) * math.log(10)
