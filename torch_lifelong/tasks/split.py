"""Holding out rows of each task."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_lifelong.errors import require, require_count
from torch_lifelong.tasks.encoding import rows_by_name


class Split(NamedTuple):
    """Positions of the training and held-out rows, task by task in the order to visit them."""

    train: np.ndarray
    test: np.ndarray


def split_rows(
    names: pd.Series,
    test_fraction: float,
    seed: int,
    *,
    max_rows: int | None = None,
    shuffle: bool = False,
) -> Split:
    """Hold out a random share of each task's rows, rounded up, but never its only row.

    Args:
        names: Each row's task.
        test_fraction: The share to hold out.
        seed: Fixes the rows and the order.
        max_rows: The most training rows to keep of a task.
        shuffle: Visit the tasks in random order, not in order of first appearance.
    """
    valid = isinstance(test_fraction, int | float) and 0 <= test_fraction < 1
    require(valid, "test_fraction", test_fraction, "at least 0 and below 1")
    require_count("seed", seed, least=0)
    if max_rows is not None:
        require_count("max_rows", max_rows)
    random = np.random.default_rng(seed)
    parts = []
    for rows in rows_by_name(names).values():
        mixed = rows[random.permutation(len(rows))]
        kept = max(len(rows) - math.ceil(round(len(rows) * test_fraction, 9)), 1)
        parts.append((np.sort(mixed[:kept][:max_rows]), np.sort(mixed[kept:])))
    if shuffle:
        parts = [parts[index] for index in random.permutation(len(parts))]
    return Split(*(np.concatenate(side) for side in zip(*parts, strict=True)))


def evaluation_names(names: pd.Series, fraction: float, seed: int) -> list[str]:
    """Draw the tasks to set aside, in random order. At least one is left to learn."""
    valid = isinstance(fraction, int | float) and 0 <= fraction < 1
    require(valid, "evaluation_fraction", fraction, "at least 0 and below 1")
    distinct = names.unique().tolist()
    count = min(max(int(len(distinct) * fraction), int(fraction > 0)), len(distinct) - 1)
    return [
        distinct[i] for i in np.random.default_rng([seed, 6]).permutation(len(distinct))[:count]
    ]
