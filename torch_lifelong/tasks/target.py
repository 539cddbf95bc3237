"""How the target column becomes numbers or labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputError, listing, require
from torch_lifelong.tasks import cells
from torch_lifelong.tasks.task import KINDS, Kind, Label

NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")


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
            kind = "binary" if cells.texts(column).nunique() == 2 else "multiclass"
        numeric = kind == "regression" or cells.looks_numeric(column)
        if numeric and kind in ("binary", "multiclass") and column.dtype.kind == "O":
            numeric = bool(cells.texts(column).str.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?").all())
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
            values = pd.Series(cells.numbers(column, decimal), column.index)
            if self.kind != "regression" and ((values % 1 == 0) & (values.abs() < 2**53)).all():
                values = values.astype(np.int64)
        else:
            values = cells.texts(column).astype(object)
            if (lower := values.str.lower()).isin(["true", "false"]).all():
                values = lower == "true"
            elif self.classes:
                values = values.map({each: self._known(each) for each in values.unique()})
        if self.kind == "binary" and self.classes:
            stray = ~values.astype(object).isin(self.classes)
            cells.refuse(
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
        twins = [each for each in self.classes if cells.plain_name(each) == cells.plain_name(label)]
        return twins[0] if len(twins) == 1 else label


def has_value(column: pd.Series) -> np.ndarray:
    """Mark the rows that have a target. Among labels, "none" or "-" may be a class."""
    if column.dtype.kind != "O":
        return column.notna().to_numpy()
    text = cells.texts(column)
    return ~np.asarray(
        cells.is_missing(text) if cells.looks_numeric(column) else text.isin(NO_LABEL), bool
    )


def _pair(name: str, seen: list[Label], positive: Label | None) -> tuple[Label, ...]:
    if len(seen) != 2:
        raise InputError(f"A binary target needs two labels, but {name!r} has {listing(seen)}.")
    if positive is None:
        return tuple(seen)
    for pair in (seen, seen[::-1]):
        if positive == pair[1] or cells.plain_name(positive) == cells.plain_name(pair[1]):
            return tuple(pair)
    raise InputError(f"The positive label {positive!r} is not in {name!r}: {listing(seen)}.")


def _drawn_alike(labels: pd.Series, names: pd.Series) -> bool:
    """Tell whether tasks show about as many labels as they would if all shared one set."""
    tasks = labels.groupby(names.to_numpy())
    sizes, repeats = np.unique(tasks.size(), return_counts=True)
    absent = (1 - labels.value_counts(normalize=True).to_numpy()) ** sizes[:, None]
    return bool(tasks.nunique().sum() >= 0.85 * repeats @ (1 - absent).sum(1))
