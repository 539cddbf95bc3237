"""The figures of the continual-learning literature, from the matrix of accuracies.

Row ``i`` of a matrix holds each task's accuracy after task ``i`` was learned, or NaN.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd


def chance_levels(classes: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """Return each task's accuracy by a guess among the labels of the tasks before it.

    >>> chance_levels(["ab", "ab", "cd", "ae"]).tolist()
    [0.0, 0.5, 0.0, 0.125]
    """
    chances, seen = [], set[Hashable]()
    for labels in classes:
        chances.append(len(seen & set(labels)) / len(labels) / max(len(seen), 1))
        seen.update(labels)
    return np.array(chances)


def continual_metrics(
    matrix: np.ndarray, chance: np.ndarray | None = None
) -> dict[str, float | None]:
    """Return the figures for a matrix ``(T, T)``, with ``None`` for any that is undefined.

    ``average_accuracy`` is the mean of the last row. ``average_incremental_accuracy`` is the mean
    over steps of the mean over the tasks so far. ``average_forgetting`` is the fall from each
    task's best before the last step, over all tasks but the last (Chaudhry and others, 2018); it
    may be negative. ``zero_shot_transfer`` is each later task's accuracy just before it came,
    less its ``chance`` ``(T,)``: the forward transfer of Lopez-Paz and Ranzato (2017).

    >>> metrics = continual_metrics(np.array([[1.0, 0.75], [0.5, 1.0]]), np.array([0.5, 0.5]))
    >>> list(metrics.values())
    [0.75, 0.875, 0.5, 0.25]
    """
    seen = pd.DataFrame(matrix).where(np.tri(len(matrix), dtype=bool))
    before = np.diagonal(matrix, 1) - (np.nan if chance is None else chance[1:])
    metrics = {
        "average_accuracy": seen.iloc[-1].mean(),
        "average_incremental_accuracy": seen.mean(axis=1).mean(),
        "average_forgetting": (seen.iloc[:-1].max() - seen.iloc[-1]).mean(),
        "zero_shot_transfer": pd.Series(before).mean(),
    }
    return {key: None if np.isnan(value) else float(value) for key, value in metrics.items()}
