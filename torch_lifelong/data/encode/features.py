"""How an input column is encoded as features."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import numpy as np
import pandas as pd

from torch_lifelong.core.schema import MISSING
from torch_lifelong.data.parse import booleans, dates, numbers
from torch_lifelong.data.parse.cells import (
    MISSING_WORDS,
    Column,
    are_codes,
    is_missing,
    mostly,
    plain_name,
    refuse,
    row_name,
)
from torch_lifelong.data.parse.missing import code_of
from torch_lifelong.data.table import Table
from torch_lifelong.errors import listing
from torch_lifelong.notices import warn

# Only the commonest MAX_CATEGORIES levels get indicators. The others are encoded as all zeros.
MAX_CATEGORIES, MAX_SPELLINGS = 100, 2000
_FIGURES = r"\D{0,4}\d.*"
_IDENTIFIER = r"(?:^|[\W_])(?i:id)$|[a-z]I[Dd]$"


@dataclass(frozen=True)
class Feature:
    """An input column, as its training rows showed it.

    A number or date becomes ``(value - centre) / scale``, and ``fill`` stands in for a missing
    one. A category becomes one indicator per level; an empty cell is a level like any other.
    A parent becomes a hash of its level, and an exposure or a weight stays as it is.

    Attributes:
        order: The order of day and month, for a later table that does not show it.
        marks_missing: Whether a missing number becomes ``MISSING``, for the learner to fill.
        is_late: Whether earlier rows lack it. A number then has an indicator for being missing.
        spellings: How tables have spelt a category's levels, or the parents.
        tolerance: If the column was constant but for rounding, numbers this near are ``fill``.
        is_flag: Whether a number has been only 0 or 1, so that it may come as yes or no.
        is_clock: Whether it is a time of day in seconds. A plain number is then part of a day.
    """

    name: str
    type: Literal["number", "date", "category", "exposure", "parent", "weight"]
    fill: float = 0.0
    centre: float = 0.0
    scale: float = 1.0
    levels: tuple[str, ...] = ()
    order: str | None = None
    marks_missing: bool = False
    is_late: bool = False
    spellings: tuple[str, ...] = ()
    tolerance: float = 0.0
    is_flag: bool = False
    is_clock: bool = False

    @classmethod
    def fit(
        cls, table: Table, name: str, *, categorical: bool, scale: bool, asked: bool
    ) -> "Feature | None":
        """Learn a column's encoding, or warn and return ``None`` if it cannot be used."""
        column = table.column(name)
        name = column.name  # as the table spells it
        is_number = column.looks_numeric and not are_codes(column)
        if is_number and column.is_text and _flag_levels(column):
            is_number = bool(column.text.str.fullmatch(r"[^a-zA-Z]*|(?i:n/?a|nan|null|none)").all())
        if not categorical and (is_number or dates.looks_like_dates(column)):
            feature = cls(name, "number")
            if not is_number or dates.are_compact(column):
                order = table.locale.dates or dates.shown_order(column.text)
                feature = cls(name, "date", order=order)
            values = feature.values(table)
            values = values[~np.isnan(values)]
            if not len(values):
                return _left_out(name, "is empty")
            named_as_id = not asked and re.search(_IDENTIFIER, name)
            if named_as_id and _mostly_differ(len(np.unique(values)), len(values)):
                return _left_out(name, "looks like an identifier (see data.features)")
            mean = float(values[0] + (values - values[0]).mean())
            tolerance = _rounding(values, is_date=feature.type == "date")
            std = 1.0 if tolerance else float((values - mean).std()) or 1.0
            centre, std = (mean, std) if scale else (0.0, 1.0)
            is_flag = is_number and bool(np.isin(values, (0, 1)).all())
            is_clock = column.is_text and numbers.matches(column.text, numbers.TIME_OF_DAY).any()
            return replace(
                feature,
                fill=mean,
                centre=centre,
                scale=std,
                tolerance=tolerance,
                is_flag=is_flag,
                is_clock=is_number and bool(is_clock),
            )

        merged = cls(name, "category", levels=_flag_levels(column))
        counts = _counted(merged.levels_in(column))
        declared = list(map(merged.level, _declared(column)))
        categorical = categorical or 0 < len(declared) <= MAX_CATEGORIES
        seen = counts.index.to_series()
        if is_missing(seen).all() and not declared:
            return _left_out(name, "is empty")
        filled = counts.drop("", errors="ignore")
        are_remarks = not asked and filled.max() == 1 and len(filled) < counts.sum() / 10
        if not categorical and (are_remarks or _mostly_differ(len(filled), filled.sum())):
            return _left_out(name, "looks like an identifier or free text (see data.categorical)")
        if not categorical and len(filled) > 10 and mostly(seen, _FIGURES):
            message = "may hold numbers or dates that are not understood. It is read as categories"
            warn("unread_numbers", f"Column {name!r} {message}.", column=name)
        return cls(name, "category")._with_levels([*counts.index, *declared]).spelled(column)

    def grown(self, table: Table) -> "Feature":
        """Add a later table's new levels, the commonest first, up to ``MAX_CATEGORIES``."""
        if self.is_optional and self.name not in table:
            return self
        column = table.column(self.name)
        if self.type != "category":
            return self.spelled(column) if self.type == "parent" else self
        counts = _counted(self.levels_in(column)).drop(list(self.levels), errors="ignore")
        if _mostly_differ(len(counts), len(column.text)):
            return self
        declared = map(self.level, _declared(column))
        return self._with_levels([*counts.index, *declared]).spelled(column)

    def level(self, text: str) -> str:
        """Return a cell's level. A yes or no maps to the known level with the same meaning."""
        if (level := level_of(text)) in self.levels:
            return level
        known = (name for name in self.levels if name not in MISSING_WORDS)
        return booleans.by_truth(known).get(booleans.truth(level), level)

    def levels_in(self, column: Column) -> pd.Series:
        """Return the level of each cell."""
        levels = column.parsed(_levels)
        shown = [text for text in levels.unique() if text not in MISSING_WORDS]
        others = {text: level for text in shown if (level := self.level(text)) != text}
        is_third = len(shown) > 2 and not booleans.by_truth(shown)
        return levels.replace(others) if others and not is_third else levels

    def spelled(self, column: Column) -> "Feature":
        """Return the feature with this column's spellings of its levels added."""
        new = sorted(set(column.text.unique()) - set(self.spellings))
        new = [text for text in new if self.type == "parent" or level_of(text) in self.levels]
        return replace(self, spellings=(*self.spellings, *new)[:MAX_SPELLINGS])

    @property
    def spelled_levels(self) -> list[str]:
        """Each level in its first spelling."""
        first = {level_of(text): text for text in reversed(self.spellings)}
        return [first.get(level, level) or "(empty)" for level in self.levels]

    def _with_levels(self, more: list[str]) -> "Feature":
        levels = list(dict.fromkeys([*self.levels, *more]))[:MAX_CATEGORIES]
        return replace(self, levels=tuple(sorted(levels)))

    @property
    def names(self) -> list[str]:
        """The names of the features that the column becomes."""
        if self.type == "category":
            return [f"{self.name} = {level or '(empty)'}" for level in self.levels]
        return [self.name, f"{self.name} = (empty)"] if self.is_late else [self.name]

    @property
    def blank(self) -> list[float]:
        """The encoded columns of an empty cell."""
        if self.type == "category":
            return [float(level == "") for level in self.levels]
        if self.is_optional:  # No parent has the code 0, and a row counts once by default.
            return [1.0 if self.type == "weight" else 0.0]
        fill = MISSING if self.marks_missing else (self.fill - self.centre) / self.scale
        return [fill, 1.0] if self.is_late else [fill]

    @property
    def is_optional(self) -> bool:
        """Whether a prediction can do without it."""
        return self.type in ("parent", "weight")

    @property
    def is_text(self) -> bool:
        """Whether its cells are read as text, and become a ``code``."""
        return self.type in ("category", "parent")

    def code(self, text: str) -> int:
        """Return a parent's hash, or the position of a cell's level, which is -1 if it is new."""
        if self.type == "parent":
            return parent_code(level_of(text))
        level = self.level(text)
        return self.levels.index(level) if level in self.levels else -1

    def codes_by_spelling(self, missing: set[str | float]) -> dict[str, int]:
        """Return the ``code`` of each likely spelling, for programs that cannot normalise text.

        Args:
            missing: The values that the user has declared to stand for an empty cell.
        """
        known = {"", *map(level_of, self.spellings)}
        words = {*known, *self.levels, *booleans.TRUTHS}
        words |= {value if isinstance(value, str) else f"{value:.15g}" for value in missing}
        words |= {f"{word}.0" for word in words if re.fullmatch(r"-?\d+", word)}
        cases = (str, str.upper, str.title, str.capitalize)
        codes = {}
        for spelling in sorted({*self.spellings, *(case(w) for w in words for case in cases)}):
            level = "" if code_of(spelling) in missing else self.level(spelling)
            if self.type == "parent" and level in known:
                codes[spelling] = parent_code(level)
            elif level in self.levels:
                codes[spelling] = self.levels.index(level)
        return codes

    def parse(self, table: Table) -> np.ndarray:
        """Read this feature's column as one number a row, and warn of gaps and new categories.

        A category or a parent gives its ``code``, and an empty cell of any other type gives NaN.
        """
        if self.is_optional and self.name not in table:
            return np.zeros(len(table))
        column = table.column(self.name)
        if self.type == "parent":
            levels = column.parsed(_levels)
            hashes = {level: parent_code(level) for level in levels.unique()}
            return levels.map(hashes).to_numpy(float)
        if self.type == "category":
            levels = self.levels_in(column)
            codes = pd.Index(self.levels).get_indexer(pd.Index(levels))
            if n_new := int((codes < 0).sum()):
                warn(
                    "unknown_categories",
                    f"Column {self.name!r} has new or rare categories in {n_new} rows "
                    f"({listing(levels[codes < 0].unique(), 4)}). Their indicators are all 0.",
                    column=self.name,
                    count=n_new,
                )
            return codes
        values = self.values(table)
        if self.type == "exposure":
            refuse(column.cells, ~(values > 0), "is not a valid exposure, which must be above 0")
        if self.type == "weight":
            refuse(column.cells, ~(values >= 0), "is not a valid weight, which must be 0 or more")
        if not self.is_late and (is_gap := np.isnan(values)).any():
            first = row_name(column.cells.index[is_gap.argmax()])
            warn(
                "missing_numbers",
                f"Column {self.name!r} is missing in {is_gap.sum()} rows (first: {first}). "
                "Its training mean is used there.",
                column=self.name,
                count=int(is_gap.sum()),
            )
        return values

    def values(self, table: Table) -> np.ndarray:
        """Return the column's numbers or levels, which do not depend on how it was written."""
        column, locale = table.column(self.name), table.locale
        if self.is_text:
            return self.levels_in(column).to_numpy(object)
        if self.type == "date":
            near = (self.fill or None) if column.looks_numeric else None
            return column.parsed(dates.days, locale.dates, self.order, near)
        if self.is_flag and column.is_text and _flag_levels(column):
            return column.text.map(booleans.truth).to_numpy(float, na_value=np.nan)
        values = locale.numbers(column)
        if self.is_clock and not numbers.matches(column.text, numbers.ANY_CLOCK).any():
            refuse(column.cells, (values < 0) | (values >= 1), "is not a valid time, such as 14:30")
            return 86_400 * values  # A spreadsheet stores a time as a fraction of a day.
        return values


def is_empty(column: Column) -> bool:
    """Tell whether no cell has a value."""
    return bool(is_missing(column.text).all())


def _counted(levels: pd.Series) -> pd.Series:
    """Count levels, the commonest first, and ties by name."""
    return levels.value_counts().sort_index().sort_values(ascending=False, kind="stable")


def _flag_levels(column: Column) -> tuple[str, ...]:
    """Return the commonest spellings of yes and no, if the column holds nothing else."""
    if column.text.head(200).nunique() > len(booleans.TRUTHS):
        return ()
    spellings = _counted(column.parsed(_levels)).index
    return tuple(
        booleans.by_truth(text for text in spellings if text not in MISSING_WORDS).values()
    )


def _rounding(values: np.ndarray, *, is_date: bool) -> float:
    """Return a tolerance if the values differ only by float64 or float32 rounding, else 0."""
    size, spread = float(np.abs(values).max()), float(np.ptp(values))
    if size < 1e-12:  # The residue of a subtraction has only a few binary digits.
        return 1e-12 if not (values * 2.0**64 % 1).any() else 0.0
    is_single = not is_date and spread < 5e-7 * size and (values % 1).any()
    if spread < 1e-13 * size or (is_single and len(np.unique(values)) <= 8):
        return max(2 * spread, 1e-13 * size)
    return 0.0


def _mostly_differ(n_distinct: int, n_filled: int) -> bool:
    return n_distinct > max(20, n_filled / 2)


@lru_cache(4096)
def level_of(text: str) -> str:
    """Normalise a cell's case, spacing and ending, so that a category's spellings are equal."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain_name(text).rstrip("."))


def parent_code(level: str) -> int:
    """Hash a parent to a number that a float64 holds exactly. An empty one is 0."""
    return int(sha256(level.encode()).hexdigest()[:12], 16) + 1 if level else 0


def _levels(column: Column) -> pd.Series:
    return column.text.map({text: level_of(text) for text in column.text.unique()}).astype("string")


def _declared(column: Column) -> list[str]:
    """Return the levels of a ``pd.Categorical``, whether or not any row shows them."""
    if not isinstance(column.cells.dtype, pd.CategoricalDtype):
        return []
    return list(_levels(Column(column.cells.cat.categories.to_series())))


def _left_out(name: str, reason: str) -> "Feature | None":
    warn("column_left_out", f"Column {name!r} {reason}, so it is left out.", column=name)
    return None
