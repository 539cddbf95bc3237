"""How one input column becomes features."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputWarning, listing
from torch_lifelong.tasks import cells

# Rarer categories than these share the all-zero code.
MOST_CATEGORIES = 100


@dataclass(frozen=True)
class Feature:
    """An input column, as its training rows showed it.

    A number or date becomes ``(value - centre) / scale``, and ``fill`` stands in for a missing
    one. A category becomes one indicator per level; an empty cell is a level like any other.
    """

    name: str
    type: Literal["number", "date", "category"]
    fill: float = 0.0
    centre: float = 0.0
    scale: float = 1.0
    levels: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls, column: pd.Series, decimal: str | None, *, categorical: bool, scale: bool
    ) -> "Feature | None":
        """Learn a column's encoding, or warn and return ``None`` if it is of no use."""
        name = str(column.name)
        if not categorical and (cells.looks_numeric(column) or cells.looks_like_dates(column)):
            feature = cls(name, "number" if cells.looks_numeric(column) else "date")
            values = feature._values(column, decimal)
            values = values[~np.isnan(values)]
            if not len(values):
                return _left_out(name, "is empty")
            mean = float(values[0] + (values - values[0]).mean())
            spread = float((values - mean).std()) or 1.0
            return cls(name, feature.type, mean, *((mean, spread) if scale else (0.0, 1.0)))

        counts = (
            _levels(column).value_counts().sort_index().sort_values(ascending=False, kind="stable")
        )
        if cells.is_missing(counts.index.to_series()).all():
            return _left_out(name, "is empty")
        filled = counts.drop("", errors="ignore")
        if not categorical and len(filled) > max(20, filled.sum() / 2):
            return _left_out(name, "looks like an identifier or free text (see data.categorical)")
        return cls(name, "category", levels=tuple(sorted(counts.index[:MOST_CATEGORIES])))

    @property
    def names(self) -> list[str]:
        """The names of the features that the column becomes."""
        if self.type == "category":
            return [f"{self.name} = {level or '(empty)'}" for level in self.levels]
        return [self.name]

    def encode(self, table: pd.DataFrame, decimal: str | None) -> np.ndarray:
        """Return ``(n, len(names))`` from the table's column of this name."""
        column = cells.find_column(table, self.name)
        if self.type == "category":
            found = _levels(column)
            codes = pd.Index(self.levels).get_indexer(pd.Index(found))
            if (codes < 0).any():
                warnings.warn(
                    f"Column {self.name!r} has new or rare categories in {(codes < 0).sum()} rows "
                    f"({listing(found[codes < 0].unique(), 4)}), taken as none of the known ones.",
                    InputWarning,
                    stacklevel=2,
                )
            return np.asarray(codes[:, None] == np.arange(len(self.levels)), dtype=np.float64)
        values = self._values(column, decimal)
        if (missing := np.isnan(values)).any():
            warnings.warn(
                f"Column {self.name!r} is missing in {missing.sum()} rows (first: row "
                f"{column.index[missing][0]}), where its training mean stands in.",
                InputWarning,
                stacklevel=2,
            )
        return (np.where(missing, self.fill, values)[:, None] - self.centre) / self.scale

    def _values(self, column: pd.Series, decimal: str | None) -> np.ndarray:
        return cells.days(column) if self.type == "date" else cells.numbers(column, decimal)


def _levels(column: pd.Series) -> pd.Series:
    text = cells.texts(column)
    return text.map({level: cells.plain_name(level) for level in text.unique()}).astype("string")


def _left_out(name: str, reason: str) -> "Feature | None":
    warnings.warn(f"Column {name!r} {reason}, so it is left out.", InputWarning, stacklevel=3)
    return None
