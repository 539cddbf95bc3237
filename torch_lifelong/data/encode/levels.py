"""The levels of a category or a parent, however their cells are spelt."""

import re
from functools import lru_cache
from hashlib import sha256

import pandas as pd

from torch_lifelong.data.parse import booleans
from torch_lifelong.data.parse.cells import MISSING_WORDS, Column, plain_name


@lru_cache(4096)
def level_of(text: str) -> str:
    """Normalise a cell's case, spacing and ending, so that a category's spellings are equal."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain_name(text).rstrip("."))


def parent_code(level: str) -> int:
    """Hash a parent to a number that a float64 holds exactly. An empty one is 0."""
    return int(sha256(level.encode()).hexdigest()[:12], 16) + 1 if level else 0


def levels_of(column: Column) -> pd.Series:
    """Return the ``level_of`` each cell."""
    return column.parsed(_levels)


def _levels(column: Column) -> pd.Series:
    codes, texts = column.text.factorize(use_na_sentinel=False)
    levels = pd.array([level_of(text) for text in texts.tolist()], dtype="string")
    return pd.Series(levels.take(codes), column.text.index, name=column.text.name)


def declared_levels(column: Column) -> list[str]:
    """Return the levels of a ``pd.Categorical``, whether or not any row shows them."""
    if not isinstance(column.cells.dtype, pd.CategoricalDtype):
        return []
    return list(_levels(Column(column.cells.cat.categories.to_series())))


def counted(levels: pd.Series) -> pd.Series:
    """Count levels, the commonest first, and ties by name."""
    return levels.value_counts().sort_index().sort_values(ascending=False, kind="stable")


def flag_levels(column: Column) -> tuple[str, ...]:
    """Return the commonest spellings of yes and no, if the column holds nothing else."""
    if column.text.head(200).nunique() > len(booleans.TRUTHS):
        return ()
    spellings = counted(levels_of(column)).index
    return tuple(
        booleans.by_truth(text for text in spellings if text not in MISSING_WORDS).values()
    )


def mostly_differ(n_distinct: int, n_filled: int) -> bool:
    """Tell whether a column has too many values for them to be levels."""
    return n_distinct > max(20, n_filled / 2)
