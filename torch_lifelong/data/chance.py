"""How surprising it would be for a fresh row to equal an earlier one.

The features may be a design that is the same every night. So they count only where they look
measured, and otherwise the surprise is that of the target, given the features.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from torch_lifelong.data.hashing import counts_in, row_hashes

# What it adds, in nats, that a row is its task's only one at its time.
OWN_MOMENT = 3.0
# A column looks measured if this share of its values differ.
DISTINCT = 0.8


def surprisal(
    names: np.ndarray, features: Sequence[np.ndarray], target: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """Estimate, in nats and on the low side, the surprise of each row's coming again."""
    tasks = row_hashes([names])
    n_rows = _crowds(tasks)
    share = (_crowds(tasks, target) + _crowds(target) / len(tasks)) / (n_rows + 1)
    of_target = np.maximum(-np.log(share), _digits(target)) - np.log(_crowds(tasks, *features))
    measured = sum(_digits(each) * (_crowds(tasks, each) < n_rows) for each in features)
    found: np.ndarray = of_target.clip(0) + np.clip(measured - np.log(n_rows), 0, None)
    if times is not None and (_crowds(tasks, times) == 1).all():
        found += OWN_MOMENT
    return found


def _crowds(*columns: np.ndarray) -> np.ndarray:
    """Count the rows that have each row's values."""
    hashes = row_hashes(columns)
    return counts_in(hashes, hashes)


def _digits(column: np.ndarray) -> np.ndarray:
    """Return the nats in each value's later digits, if the column looks measured."""
    if len(pd.unique(column)) < DISTINCT * len(column):
        return np.zeros(len(column))
    if column.dtype == object:
        return np.full(len(column), math.log(len(column)))
    sizes = np.abs(np.where(np.isfinite(column) & (column != 0), column, 1.0))
    scaled = (sizes / 10.0 ** np.floor(np.log10(sizes)))[:, None] * 10.0 ** np.arange(5)
    later = (np.abs(scaled - scaled.round()) > 1e-7 * scaled).sum(1)
    found: np.ndarray = (later - 0.5).clip(0) * math.log(10)
    return found
