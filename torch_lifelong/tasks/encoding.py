"""From a table to tasks, by an encoding that is learned once and then kept."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputError, InputWarning, listing
from torch_lifelong.tasks import cells
from torch_lifelong.tasks.features import Feature
from torch_lifelong.tasks.input_column import InputColumn
from torch_lifelong.tasks.target import Target, has_value
from torch_lifelong.tasks.task import Kind, Label, Task

MOST_FEATURES = 4096
TOTALS = ("total", "totals", "grand total")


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
        return cells.texts(cells.find_column(table, self.task))

    def labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that have a task and a target, and warn of the others."""
        names = self.task_names(table)
        named = (names != "").to_numpy(bool)
        usable = named & has_value(cells.find_column(table, self.target))
        if not usable.any():
            raise InputError(f"No row has values in both {self.task!r} and {self.target!r}.")
        if not usable.all():
            emptied = sorted(set(names[named]) - set(names[usable]))
            warnings.warn(
                f"{(~usable).sum()} rows have no {self.task!r} or no {self.target!r} and are left "
                f"out (first: row {table.index[~usable][0]})."
                + (f" That leaves no rows for task {listing(emptied)}." if emptied else ""),
                InputWarning,
                stacklevel=2,
            )
        single = names[usable & ~names.duplicated(keep=False).to_numpy()]
        if totals := [name for name in single if cells.plain_name(name).rstrip(":") in TOTALS]:
            raise InputError(
                f"Column {self.task!r} has one row named {totals[0]!r}, which looks like a "
                "spreadsheet's total. Remove that row, or rename the task."
            )
        return table[usable]


@dataclass(frozen=True)
class Encoding:
    """The features and the target of a table, fitted to its training rows."""

    features: tuple[Feature, ...]
    target: Target
    array_width: int | None = None  # of arrays, whose columns are known only by position
    input: InputColumn | None = None

    @classmethod
    def fit(cls, table: pd.DataFrame, columns: Columns, decimal: str | None) -> "Encoding":
        """Learn the encoding from rows that all have a task and a target."""

        def resolved(names: Sequence[str]) -> list[str]:
            return [str(cells.find_column(table, name).name) for name in names]

        roles = resolved([columns.task, columns.target])
        if roles[0] == roles[1]:
            raise InputError(f"Column {roles[0]!r} cannot be both the task and the target.")
        if columns.features is not None and roles[1] in resolved(columns.features):
            raise InputError(f"Column {roles[1]!r} cannot be both a feature and the target.")
        target = Target.fit(
            cells.find_column(table, columns.target),
            columns.task_names(table),
            decimal,
            kind=columns.kind,
            positive=columns.positive,
            own_labels=table.attrs.get("own_labels", False),
        )
        raw = None
        if (source := columns.input or table.attrs.get("input")) is not None:
            raw = InputColumn.fit(cells.find_column(table, source))
            if raw.name in roles:
                raise InputError(f"Column {raw.name!r} cannot be the input as well.")
        _warn_of_near_twins(columns.task_names(table))
        if not target.numeric:
            _warn_of_near_twins(cells.texts(cells.find_column(table, columns.target)))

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
                cells.find_column(table, name),
                decimal,
                categorical=name in categorical,
                scale=columns.scale,
            )
            for name in dict.fromkeys(chosen)
            if name not in ignored and not (raw and name == raw.name)
        ]
        encoding = cls(tuple(filter(None, fitted)), target, table.attrs.get("array_width"), raw)
        if len(encoding.names) > MOST_FEATURES:
            raise InputError(
                f"The table makes {len(encoding.names)} features, and the limit is "
                f"{MOST_FEATURES}. Choose some with data.features or data.ignore."
            )
        return encoding

    @property
    def names(self) -> list[str]:
        """The name of each encoded feature."""
        return [name for feature in self.features for name in feature.names]

    def inputs(self, table: pd.DataFrame, decimal: str | None) -> np.ndarray:
        """Encode a table's features as ``(n, d)``."""
        width = table.attrs.get("array_width")
        if width and self.array_width and width != self.array_width:
            raise InputError(f"'x' has {width} columns, but the model learned {self.array_width}.")
        parts = [feature.encode(table, decimal) for feature in self.features]
        return np.concatenate([np.empty((len(table), 0)), *parts], axis=1)

    def tasks(
        self, table: pd.DataFrame, x: Any, names: pd.Series, decimal: str | None
    ) -> list[Task]:
        """Join a table's targets to its inputs ``x``: a task per name, as they first appear."""
        target = self.target
        y = target.read(cells.find_column(table, target.name), decimal).to_numpy()

        def classes(rows: np.ndarray) -> tuple[Label, ...] | None:
            if not target.classes:
                return None
            return tuple(dict.fromkeys([*target.classes, *np.unique(y[rows]).tolist()]))

        return [
            Task(name, x[rows], y[rows], target.kind, classes(rows))
            for name, rows in rows_by_name(names).items()
        ]

    def to_plain(self) -> dict[str, Any]:
        """Return the encoding as plain values."""
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Encoding":
        """Undo ``to_plain``."""
        features = tuple(Feature(**feature) for feature in plain["features"])
        raw = plain["input"] and InputColumn(**plain["input"])
        return cls(features, Target(**plain["target"]), plain["array_width"], raw)


def rows_by_name(names: pd.Series) -> dict[str, np.ndarray]:
    """Return the positions of each name's rows, in order of first appearance."""
    codes, distinct = pd.factorize(names)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(distinct.tolist(), groups, strict=False))


def _unnamed(name: str) -> bool:
    return not name or name.startswith("Unnamed: ")


def _warn_of_near_twins(text: pd.Series) -> None:
    distinct = pd.Series(text.unique())
    twins = distinct[distinct.map(cells.plain_name).duplicated(keep=False)]
    if len(twins):
        shown = listing(sorted(twins, key=cells.plain_name), 4)
        warnings.warn(
            f"Column {text.name!r} has values that differ only in case or spacing, which are "
            f"kept apart: {shown}.",
            InputWarning,
            stacklevel=3,
        )
