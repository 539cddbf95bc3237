"""How one column becomes features, targets or raw inputs."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image

from torch_lifelong.core.inputs import Inputs, names_an_image
from torch_lifelong.core.task import KINDS, Kind, Label
from torch_lifelong.data import dates, parsing
from torch_lifelong.data.parsing import Locale
from torch_lifelong.errors import InputError, InputWarning, listing, require

# Rarer categories than these share the all-zero code.
MOST_CATEGORIES = 100
_FIGURES = r"\D{0,4}\d.*"
_IDENTIFIER = r"(?:^|[\W_])(?i:id)$|[a-z]I[Dd]$"
NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")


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
        cls, column: pd.Series, locale: Locale, *, categorical: bool, scale: bool, asked: bool
    ) -> "Feature | None":
        """Learn a column's encoding, or warn and return ``None`` if it is of no use."""
        name = str(column.name)
        if not categorical and (parsing.looks_numeric(column) or dates.looks_like_dates(column)):
            feature = cls(name, "number")
            if not parsing.looks_numeric(column):
                feature = cls(name, "date", order=locale.dates or dates.shown_order(column))
            values = feature._values(column, locale)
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
            std = float((values - mean).std()) or 1.0
            units = (mean, std) if scale else (0.0, 1.0)
            return cls(name, feature.type, mean, *units, order=feature.order)

        counts = (
            _levels(column).value_counts().sort_index().sort_values(ascending=False, kind="stable")
        )
        if parsing.is_missing(counts.index.to_series()).all():
            return _left_out(name, "is empty")
        filled = counts.drop("", errors="ignore")
        remarks = not asked and filled.max() == 1 and len(filled) < len(column) / 10
        if not categorical and (remarks or _mostly_differ(len(filled), filled.sum())):
            return _left_out(name, "looks like an identifier or free text (see data.categorical)")
        if (
            not categorical
            and len(filled) > 10
            and parsing.mostly(filled.index.to_series(), _FIGURES)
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

    def encode(self, table: pd.DataFrame, locale: Locale) -> np.ndarray:
        """Return ``(n, len(names))`` from the table's column of this name."""
        column = parsing.find_column(table, self.name)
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
        values = self._values(column, locale)
        if (missing := np.isnan(values)).any():
            first = parsing.row_name(column.index[missing][0])
            message = f"Column {self.name!r} is missing in {missing.sum()} rows (first: {first})"
            warnings.warn(f"{message}, where its training mean stands in.", InputWarning, 2)
        return (np.where(missing, self.fill, values)[:, None] - self.centre) / self.scale

    def plain_values(self, table: pd.DataFrame, locale: Locale) -> np.ndarray:
        """Return the column's numbers or levels, which do not depend on how it was written."""
        column = parsing.find_column(table, self.name)
        if self.type == "category":
            return _levels(column).to_numpy(object)
        return np.nan_to_num(self._values(column, locale), nan=np.inf)

    def _values(self, column: pd.Series, locale: Locale) -> np.ndarray:
        if self.type == "date":
            return dates.days(column, locale.dates, self.order)
        return parsing.numbers(column, locale.decimal)


def _mostly_differ(n_distinct: int, n_filled: int) -> bool:
    return n_distinct > max(20, n_filled / 2)


def _levels(column: pd.Series) -> pd.Series:
    text = parsing.texts(column)
    return text.map({level: _level(level) for level in text.unique()}).astype("string")


def _level(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", parsing.plain_name(text).rstrip("."))


def _left_out(name: str, reason: str) -> "Feature | None":
    warnings.warn(f"Column {name!r} {reason}, so it is left out.", InputWarning, stacklevel=3)
    return None


@dataclass(frozen=True)
class Target:
    """The target column, as its training rows showed it.

    Attributes:
        classes: For a binary target, the negative and positive labels. For a multiclass one,
            the labels that every task can predict; empty if each task has only its own.
        numeric: Whether the cells are numbers, so that ``1`` and ``1.0`` are one label.
    """

    name: str
    kind: Kind
    classes: tuple[Label, ...]
    numeric: bool

    @classmethod
    def fit(
        cls,
        column: pd.Series,
        names: pd.Series,
        decimal: str | None,
        *,
        kind: Kind | None,
        positive: Label | None,
        own_labels: bool = False,
    ) -> "Target":
        """Infer what is not given: two values are binary, numbers regression, text multiclass.

        ``own_labels`` says that the cells are classes, and that each task has only its own.
        """
        require(kind in (None, *KINDS), "kind", kind, f"one of {listing(KINDS)}")
        name = str(column.name)
        if own_labels and kind is None:
            kind = "binary" if parsing.texts(column).nunique() == 2 else "multiclass"
        numeric = kind == "regression" or parsing.looks_numeric(column)
        if numeric and kind in ("binary", "multiclass") and column.dtype.kind == "O":
            numeric = bool(parsing.texts(column).str.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?").all())
        values = cls(name, kind or "multiclass", (), numeric).read(column, decimal)
        seen: list[Label] = sorted(values.unique().tolist())
        if set(seen) < {0, 1} and kind != "multiclass":
            seen = [False, True] if isinstance(seen[0], bool) else [0, 1]
        kind = kind or ("binary" if len(seen) == 2 else "regression" if numeric else "multiclass")
        if positive is not None and kind != "binary":
            raise InputError(f"A positive label needs a binary target, but {name!r} is {kind}.")
        if kind == "regression":
            return cls(name, kind, (), numeric)
        if kind == "binary":
            return cls(name, kind, _pair(name, seen, positive), numeric)
        if own_labels:
            return cls(name, kind, (), numeric)
        if len(seen) > max(20, 0.9 * len(values)):
            raise InputError(f"Target {name!r} has {len(seen)} labels in {len(values)} rows.")
        return cls(name, kind, tuple(seen) if _drawn_alike(values, names) else (), numeric)

    def read(self, column: pd.Series, decimal: str | None) -> pd.Series:
        """Return the column's numbers or labels. It must have no missing cells."""
        if self.numeric:
            values = pd.Series(parsing.numbers(column, decimal), column.index)
            if self.kind != "regression" and ((values % 1 == 0) & (values.abs() < 2**53)).all():
                values = values.astype(np.int64)
        else:
            values = parsing.texts(column).astype(object)
            if (lower := values.str.lower()).isin(["true", "false"]).all():
                values = lower == "true"
            elif self.classes:
                values = values.map({each: self._known(each) for each in values.unique()})
        if self.kind == "binary" and self.classes:
            stray = ~values.astype(object).isin(self.classes)
            parsing.refuse(
                column,
                stray,
                f"is not one of the two classes {listing(self.classes)} seen in training. "
                "For more classes, train a new model with data.kind=multiclass",
            )
        return values

    def _known(self, label: str) -> Label:
        """Return the one class that differs from a label only in case or spacing, if any."""
        if label in self.classes:
            return label
        twins = [
            each for each in self.classes if parsing.plain_name(each) == parsing.plain_name(label)
        ]
        return twins[0] if len(twins) == 1 else label


def has_value(column: pd.Series) -> np.ndarray:
    """Mark the rows that have a target. Among labels, "none" or "-" may be a class."""
    if column.dtype.kind != "O":
        return column.notna().to_numpy()
    text = parsing.texts(column)
    return ~np.asarray(
        parsing.is_missing(text) if parsing.looks_numeric(column) else text.isin(NO_LABEL), bool
    )


def _pair(name: str, seen: list[Label], positive: Label | None) -> tuple[Label, ...]:
    if len(seen) != 2:
        raise InputError(f"A binary target needs two labels, but {name!r} has {listing(seen)}.")
    if positive is None:
        return tuple(seen)
    for pair in (seen, seen[::-1]):
        if positive == pair[1] or parsing.plain_name(positive) == parsing.plain_name(pair[1]):
            return tuple(pair)
    raise InputError(f"The positive label {positive!r} is not in {name!r}: {listing(seen)}.")


def _drawn_alike(labels: pd.Series, names: pd.Series) -> bool:
    """Tell whether tasks show about as many labels as they would if all shared one set."""
    tasks = labels.groupby(names.to_numpy())
    sizes, repeats = np.unique(tasks.size(), return_counts=True)
    absent = (1 - labels.value_counts(normalize=True).to_numpy()) ** sizes[:, None]
    return bool(tasks.nunique().sum() >= 0.85 * repeats @ (1 - absent).sum(1))


@dataclass(frozen=True)
class InputColumn:
    """That column, as its training rows showed it. ``shape`` and ``dtype`` are of an array."""

    name: str
    type: Literal["image", "text", "array"]
    shape: tuple[int, ...] = ()
    dtype: str = ""

    @classmethod
    def fit(cls, column: pd.Series) -> "InputColumn":
        """Take text for the paths of images if most of it ends as their names do."""
        name, first = str(column.name), next(iter(Inputs(column.dropna())), "")
        if isinstance(first, Path | Image.Image):
            return cls(name, "image")
        if not isinstance(first, str) and np.ndim(first):
            return cls(name, "array", tuple(np.shape(first)), np.asarray(first).dtype.name)
        text = parsing.texts(column)
        return cls(name, "image" if text[text != ""].map(names_an_image).mean() > 0.5 else "text")

    def read(self, table: pd.DataFrame) -> Inputs:
        """Return the inputs. A relative path starts from the folder of the table's file."""
        column = parsing.find_column(table, self.name)
        if self.type == "text":
            return Inputs(column.astype("string").fillna("").str.strip())
        shared = table.attrs.get("folder", "")
        items = []
        for row, item in column.items():
            if item is None or item is pd.NA or (isinstance(item, str | float) and _blank(item)):
                raise InputError(
                    f"Column {self.name!r}, {parsing.row_name(row)}: there is no {self.type}."
                )
            folder = Path(row[0]).parent if shared is None else Path(shared)
            is_path = isinstance(item, str | Path)
            items.append(folder / Path(str(item).strip()).expanduser() if is_path else item)
        return Inputs(items)


def _blank(item: str | float) -> bool:
    return isinstance(item, float) or not item.strip()
