"""From a table to tasks, by an encoding that is learned once and then kept."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Kind, Label, Task
from torch_lifelong.data import parsing
from torch_lifelong.data.columns import Feature, InputColumn, Target, has_value
from torch_lifelong.data.dates import ORDERS, looks_like_dates, shown_order
from torch_lifelong.data.duplicates import row_hashes
from torch_lifelong.data.parsing import Locale, rows_by_name
from torch_lifelong.errors import InputError, InputWarning, listing, require

TOTALS = ("total", "totals", "grand total", "subtotal")
_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}


@dataclass(frozen=True)
class Columns:
    """What the user says about a table's columns. ``Model`` documents the fields."""

    task: str
    target: str
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    kind: Kind | None = None
    positive: Label | None = None
    scale: bool = True
    input: str | None = None

    def task_names(self, table: pd.DataFrame) -> pd.Series:
        """Return each row's task name, which is empty where there is none."""
        names = parsing.texts(parsing.find_column(table, self.task))
        return names.replace(table.attrs["aliases"]) if table.attrs.get("aliases") else names

    def labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that have a task and a target, and warn of the others."""
        names = self.task_names(table)
        named = (names != "").to_numpy(bool)
        usable = named & has_value(parsing.find_column(table, self.target))
        if not usable.any():
            raise InputError(f"No row has values in both {self.task!r} and {self.target!r}.")
        if not usable.all():
            emptied = sorted(set(names[named]) - set(names[usable]))
            warnings.warn(
                f"{(~usable).sum()} rows have no {self.task!r} or no {self.target!r} and are left "
                f"out (first: {parsing.row_name(table.index[~usable][0])})."
                + (f" That leaves no rows for task {listing(emptied)}." if emptied else ""),
                InputWarning,
                stacklevel=2,
            )
        self.refuse_totals(names[usable])
        return table[usable]

    def refuse_totals(self, names: pd.Series) -> None:
        """Refuse a row that sums up the others."""
        counts = names.value_counts(sort=False)
        rare = counts.index[(counts == 1) | (counts < counts.max() / 4)]
        for name in rare[rare.str.contains("total", case=False)]:
            task, _, last = name.rpartition(" ")
            subtotal = task in counts.index and last.lower() == "total"
            if subtotal or parsing.plain_name(name).rstrip(":") in TOTALS:
                raise InputError(
                    f"Column {self.task!r} has a row named {name!r}, which looks like a "
                    "spreadsheet's total. Remove that row, or rename the task."
                )


@dataclass(frozen=True)
class Encoding:
    """The features and the target of a table, fitted to its training rows."""

    features: tuple[Feature, ...]
    target: Target
    array_width: int | None = None  # of arrays, whose columns are known only by position
    input: InputColumn | None = None
    decimal: str | None = None  # the mark, for a later table that does not show it

    @classmethod
    def fit(cls, table: pd.DataFrame, columns: Columns, locale: Locale) -> "Encoding":
        """Learn the encoding from rows that all have a task and a target."""

        def resolved(names: Sequence[str]) -> list[str]:
            return [str(parsing.find_column(table, name).name) for name in names]

        roles = resolved([columns.task, columns.target])
        if roles[0] == roles[1]:
            raise InputError(f"Column {roles[0]!r} cannot be both the task and the target.")
        if columns.features is not None and roles[1] in resolved(columns.features):
            raise InputError(f"Column {roles[1]!r} cannot be both a feature and the target.")
        target = Target.fit(
            parsing.find_column(table, columns.target),
            columns.task_names(table),
            locale.decimal,
            kind=columns.kind,
            positive=columns.positive,
            own_labels=table.attrs.get("own_labels", False),
        )
        raw = None
        if (source := columns.input or table.attrs.get("input")) is not None:
            raw = InputColumn.fit(parsing.find_column(table, source))
            if raw.name in roles:
                raise InputError(f"Column {raw.name!r} cannot be the input as well.")
        _warn_of_near_twins(columns.task_names(table))
        if not target.numeric:
            _warn_of_near_twins(parsing.texts(parsing.find_column(table, columns.target)))

        if columns.features is None:
            chosen = [name for name in map(str, table.columns) if name not in roles]
            if any(_unnamed(name) for name in chosen):
                warnings.warn("A column with no name is left out.", InputWarning, stacklevel=2)
            chosen = [name for name in chosen if not _unnamed(name)]
        else:
            chosen = resolved(columns.features)
        ignored, categorical = resolved(columns.ignore), resolved(columns.categorical)
        fitted = [
            Feature.fit(
                parsing.find_column(table, name),
                locale,
                categorical=name in categorical,
                scale=columns.scale,
                asked=columns.features is not None,
            )
            for name in dict.fromkeys(chosen)
            if name not in ignored and not (raw and name == raw.name)
        ]
        width = table.attrs.get("array_width")
        return cls(tuple(filter(None, fitted)), target, width, raw, locale.decimal)

    @property
    def names(self) -> list[str]:
        """The name of each encoded feature."""
        return [name for feature in self.features for name in feature.names]

    def inputs(self, table: pd.DataFrame, locale: Locale) -> np.ndarray:
        """Encode a table's features as ``(n, d)``."""
        self._check_width(table)
        parts = [feature.encode(table, locale) for feature in self.features]
        return np.concatenate([np.empty((len(table), 0)), *parts], axis=1)

    def tasks(self, table: pd.DataFrame, x: Any, names: pd.Series, locale: Locale) -> list[Task]:
        """Join a table's targets to its inputs ``x``: a task per name, as they first appear."""
        target = self.target
        y = target.read(parsing.find_column(table, target.name), locale.decimal).to_numpy()

        def classes(rows: np.ndarray) -> tuple[Label, ...] | None:
            if not target.classes:
                return None
            return tuple(dict.fromkeys([*target.classes, *np.unique(y[rows]).tolist()]))

        return [
            Task(name, x[rows], y[rows], target.kind, classes(rows))
            for name, rows in rows_by_name(names).items()
        ]

    def hashes(self, table: pd.DataFrame, locale: Locale) -> np.ndarray:
        """Hash what is read of each row, whatever the file's format or order of columns."""
        self._check_width(table)
        target = self.target.read(parsing.find_column(table, self.target.name), locale.decimal)
        columns = [each.plain_values(table, locale) for each in self.features]
        columns.append(target.to_numpy(float if self.target.numeric else object))
        if self.input:
            columns.append(np.array(self.input.read(table).digests(), object))
        return row_hashes(columns)

    def to_plain(self) -> dict[str, Any]:
        """Return the encoding as plain values."""
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Encoding":
        """Undo ``to_plain``."""
        features = tuple(Feature(**feature) for feature in plain["features"])
        raw = plain["input"] and InputColumn(**plain["input"])
        return cls(
            features, Target(**plain["target"]), plain["array_width"], raw, plain.get("decimal")
        )

    def _check_width(self, table: pd.DataFrame) -> None:
        width = table.attrs.get("array_width")
        if width and self.array_width and width != self.array_width:
            raise InputError(f"'x' has {width} columns, but the model learned {self.array_width}.")


def _unnamed(name: str) -> bool:
    return not name or name.startswith("Unnamed: ")


def _warn_of_near_twins(text: pd.Series) -> None:
    distinct = pd.Series(text.unique())
    twins = distinct[distinct.map(parsing.plain_name).duplicated(keep=False)]
    if len(twins):
        shown = listing(sorted(twins, key=parsing.plain_name), 4)
        warnings.warn(
            f"Column {text.name!r} has values that differ only in case or spacing, which are "
            f"kept apart: {shown}.",
            InputWarning,
            stacklevel=3,
        )


def locale_of(
    rows: pd.DataFrame,
    columns: Columns,
    known: Encoding | None,
    decimal: str | None,
    dates: str | None,
) -> parsing.Locale:
    """Take the user's word, or else what the columns in use show, or else what training did."""
    require(decimal in (None, *_MARKS), "decimal", decimal, "'point' or 'comma'")
    require(dates in (None, *ORDERS), "dates", dates, f"one of {listing(ORDERS)}")
    texts = [column for _, column in rows.items() if column.dtype.kind == "O"]
    texts = [each for each in texts if each.name not in (rows.attrs.get("input"), columns.input)]
    wanted = [each.name for each in known.features] if known else columns.features
    names = {parsing.plain_name(each) for each in (rows.columns if wanted is None else wanted)}
    names -= set(map(parsing.plain_name, (columns.task, *columns.ignore, *columns.categorical)))
    names.add(parsing.plain_name(columns.target))
    used = [each for each in texts if parsing.plain_name(each.name) in names]
    mark = _MARKS[decimal] if decimal else parsing.shown_decimal(used) or (known and known.decimal)
    if not mark and rows.attrs.get("separator") == ";":  # as where the comma is the decimal mark
        for each in used:
            parsing.refuse_grouped(each)
    orders = {shown_order(each) for each in texts if looks_like_dates(each.head(200))} - {None}
    return parsing.Locale(mark or None, dates or (orders.pop() if len(orders) == 1 else None))


def aliases(names: pd.Series, learner: Learner[Any]) -> dict[str, str]:
    """Match names such as ``7`` and ``7.0`` to the spelling that a learner knows."""
    new = {name for name in names.unique() if name not in learner}
    others = {name: name[:-2] if name.endswith(".0") else f"{name}.0" for name in new}
    present = set(names.unique()) - new
    return {a: b for a, b in others.items() if b in learner and b not in present}
