"""How one input column becomes features."""

import re
import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputWarning, listing
from torch_lifelong.tasks import cells, dates
from torch_lifelong.tasks.cells import Notation

# Rarer categories than these share the all-zero code.
MOST_CATEGORIES = 100
_FIGURES = r"\D{0,4}\d.*"
_IDENTIFIER = r"(?:^|[\W_])(?i:id)$|[a-z]I[Dd]$"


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
    order: str | None = None  # of day and month, for a later table that does not show it

    @classmethod
    def fit(
        cls, column: pd.Series, notation: Notation, *, categorical: bool, scale: bool, asked: bool
    ) -> "Feature | None":
        """Learn a column's encoding, or warn and return ``None`` if it is of no use."""
        name = str(column.name)
        if not categorical and (cells.looks_numeric(column) or dates.looks_like_dates(column)):
            feature = cls(name, "number")
            if not cells.looks_numeric(column):
                feature = cls(name, "date", order=notation.dates or dates.shown_order(column))
            values = feature._values(column, notation)
            values = values[~np.isnan(values)]
            if not len(values):
                return _left_out(name, "is empty")
            if (
                not asked
                and re.search(_IDENTIFIER, name)
                and _mostly_differ(len(np.unique(values)), len(values))
            ):
                return _left_out(name, "looks like an identifier (see data.features)")
            mean = float(values[0] + (values - values[0]).mean())
            spread = float((values - mean).std()) or 1.0
            units = (mean, spread) if scale else (0.0, 1.0)
            return cls(name, feature.type, mean, *units, order=feature.order)

        counts = (
            _levels(column).value_counts().sort_index().sort_values(ascending=False, kind="stable")
        )
        if cells.is_missing(counts.index.to_series()).all():
            return _left_out(name, "is empty")
        filled = counts.drop("", errors="ignore")
        remarks = not asked and filled.max() == 1 and len(filled) < len(column) / 10
        if not categorical and (remarks or _mostly_differ(len(filled), filled.sum())):
            return _left_out(name, "looks like an identifier or free text (see data.categorical)")
        if (
            not categorical
            and len(filled) > 10
            and cells.mostly(filled.index.to_series(), _FIGURES)
        ):
            message = "may hold numbers or dates that are not understood. It is read as categories"
            warnings.warn(f"Column {name!r} {message}.", InputWarning, stacklevel=2)
        return cls(name, "category", levels=tuple(sorted(counts.index[:MOST_CATEGORIES])))

    @property
    def names(self) -> list[str]:
        """The names of the features that the column becomes."""
        if self.type == "category":
            return [f"{self.name} = {level or '(empty)'}" for level in self.levels]
        return [self.name]

    def encode(self, table: pd.DataFrame, notation: Notation) -> np.ndarray:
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
        values = self._values(column, notation)
        if (missing := np.isnan(values)).any():
            warnings.warn(
                f"Column {self.name!r} is missing in {missing.sum()} rows (first: "
                f"{cells.row_name(column.index[missing][0])}), where its training mean stands in.",
                InputWarning,
                stacklevel=2,
            )
        return (np.where(missing, self.fill, values)[:, None] - self.centre) / self.scale

    def plain_values(self, table: pd.DataFrame, notation: Notation) -> np.ndarray:
        """Return the column's numbers or levels, which do not depend on how it was written."""
        column = cells.find_column(table, self.name)
        if self.type == "category":
            return _levels(column).to_numpy(object)
        return np.nan_to_num(self._values(column, notation), nan=np.inf)

    def _values(self, column: pd.Series, notation: Notation) -> np.ndarray:
        if self.type == "date":
            return dates.days(column, notation.dates, self.order)
        return cells.numbers(column, notation.decimal)


def _mostly_differ(n_distinct: int, n_filled: int) -> bool:
    return n_distinct > max(20, n_filled / 2)


def _levels(column: pd.Series) -> pd.Series:
    text = cells.texts(column)
    return text.map({level: _level(level) for level in text.unique()}).astype("string")


def _level(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", cells.plain_name(text).rstrip("."))


def _left_out(name: str, reason: str) -> "Feature | None":
    warnings.warn(f"Column {name!r} {reason}, so it is left out.", InputWarning, stacklevel=3)
    return None
