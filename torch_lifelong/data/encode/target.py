"""How the target column is read, and what kind of task it makes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torch_lifelong.core.likelihoods import LIKELIHOODS, Kind, Likelihood
from torch_lifelong.core.task import Label
from torch_lifelong.data.parse import booleans
from torch_lifelong.data.parse.cells import Column, is_missing, plain_name, refuse
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing, require_choice

NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")

# Tasks share their labels if more than this share of new rows would have one that their task lacks.
UNSEEN_SHARE = 0.01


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

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood of this kind of target."""
        return LIKELIHOODS[self.kind]

    @classmethod
    def fit(cls, table: Table, name: str, kind: Kind | None, positive: Label | None) -> "Target":
        """Infer the kind unless given: binary for two values, else regression or multiclass."""
        require_choice("kind", kind, (None, *LIKELIHOODS))
        column, own_labels = table.column(name), table.source.own_labels
        if own_labels and kind is None:
            kind = "binary" if column.text.nunique() == 2 else "multiclass"
        has_classes = kind is not None and LIKELIHOODS[kind].has_classes
        numeric = (kind is not None and not has_classes) or column.looks_numeric
        if numeric and has_classes and column.is_text:
            numeric = bool(column.text.str.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?").all())
        pair: tuple[Label, ...] = ()
        if column.is_text and kind in (None, "binary") and 2 < column.text.nunique() < 20:
            pair = tuple(booleans.by_truth(column.text.value_counts().index).values())
            numeric = numeric and not pair
        values = cls(name, kind or "multiclass", pair, numeric).read(table)
        # For a numeric target that is not a label, a few distinct values are enough.
        seen: list[Label] = sorted(
            values.unique()[: None if has_classes or not numeric else 9].tolist()
        )
        is_declared = not numeric and isinstance(column.cells.dtype, pd.CategoricalDtype)
        if is_declared and not (kind == "binary" and len(seen) == 2):
            levels = Table.of(pd.DataFrame({name: column.cells.cat.categories}))
            seen = sorted(cls(name, "multiclass", (), numeric).read(levels).unique().tolist())
        if set(seen) < {0, 1} and kind != "multiclass":
            seen = [False, True] if isinstance(seen[0], bool) else [0, 1]
        kind = kind or ("binary" if len(seen) == 2 else "regression" if numeric else "multiclass")
        if positive is not None and kind != "binary":
            raise InputError(f"A positive label needs a binary target, but {name!r} is {kind}.")
        if kind == "binary":
            return cls(name, kind, _pair(name, seen, positive), numeric)
        if own_labels or not LIKELIHOODS[kind].has_classes:
            return cls(name, kind, (), numeric)
        if (numeric or not has_classes) and values.nunique() > max(20, 0.9 * len(values)):
            raise InputError(f"Target {name!r} has {len(seen)} labels in {len(values)} rows.")
        return cls(name, kind, tuple(seen) if _drawn_alike(values, table.names) else (), numeric)

    def read(self, table: Table) -> pd.Series:
        """Return the column's numbers or labels. It must have no missing cells."""
        column = table.column(self.name)
        if (respelt := self._flags(column)) is not None:
            return respelt
        if self.numeric:
            values = pd.Series(table.locale.numbers(column), copy=False)
            if self.likelihood.has_classes and ((values % 1 == 0) & (values.abs() < 2**53)).all():
                values = values.astype(np.int64)
            if self.kind == "count":
                refuse(
                    column.cells,
                    ((values < 0) | (values % 1 > 0)).to_numpy(),
                    "is not a valid count, which must be a whole number of 0 or more",
                )
        else:
            values = column.text.astype(object)
            if (lower := values.str.lower()).isin(["true", "false"]).all():
                values = lower == "true"
            elif self.classes:
                values = values.map({label: self._known(label) for label in values.unique()})
        if self.kind == "binary" and self.classes:
            other = "regression or count" if self.numeric else "multiclass"
            refuse(
                column.cells,
                ~values.astype(object).isin(self.classes),
                f"is not one of the two classes {listing(self.classes)} seen in training. "
                f"For more classes, train a new model with data.kind={other}",
            )
        return values

    def opened(self) -> "Target":
        """Return a target that reads the same values, but accepts new classes."""
        return replace(self, kind="multiclass") if self.classes else self

    def grown(self, table: Table, *, is_guess: bool) -> "Target":
        """Add a later table's new classes. A third value overturns an inferred binary kind."""
        if not self.classes or (self.kind == "binary" and not is_guess):
            return self
        seen = self.opened().read(table).unique().tolist()
        if not (new := sorted(set(seen) - set(self.classes), key=str)):
            return self
        if self.kind == "binary" and self.numeric:
            return replace(self, kind="regression", classes=())
        return replace(self, kind="multiclass", classes=(*self.classes, *new))

    def _flags(self, column: Column) -> pd.Series | None:
        """Read yes and no as the two classes, however they are spelt."""
        if len(self.classes) != 2 or (self.numeric and not column.is_text):
            return None
        known = booleans.by_truth(self.classes)
        labels = {text: known.get(booleans.truth(text)) for text in column.text.unique()}
        if (
            not known
            or None in labels.values()
            or (len(labels) > 2 and not booleans.by_truth(labels))
        ):
            return None
        return column.text.astype(object).map(labels)

    def _known(self, label: str) -> Label:
        """Return the one class that differs from a label only in case or spacing, if any."""
        if label in self.classes:
            return label
        plain = plain_name(label)
        twins = [known for known in self.classes if plain_name(known) == plain]
        return twins[0] if len(twins) == 1 else label


def has_value(column: Column) -> np.ndarray:
    """Mark the rows that have a target. Among labels, "none" or "-" may be a class."""
    if not column.is_text:
        return ~np.asarray(column.cells.array.isna())
    text = column.text
    return ~np.asarray(is_missing(text) if column.looks_numeric else text.isin(NO_LABEL))


def _pair(name: str, seen: list[Label], positive: Label | None) -> tuple[Label, ...]:
    if len(seen) != 2:
        raise InputError(f"A binary target needs two labels, but {name!r} has {listing(seen)}.")
    if positive is None:
        return tuple(seen)
    for pair in (seen, seen[::-1]):
        if positive == pair[1] or plain_name(positive) == plain_name(pair[1]):
            return tuple(pair)
    raise InputError(f"The positive label {positive!r} is not in {name!r}: {listing(seen)}.")


def _drawn_alike(labels: pd.Series, names: pd.Series) -> bool:
    """Tell whether a task's next row may well have a label that only other tasks have shown.

    It may if tasks show about as many labels as they would if all drew from one set. Where they
    favour different labels, the chance is the share of rows whose label is single in its task
    (Good, 1953).
    """
    tasks = labels.groupby(names.to_numpy())
    counts = tasks.value_counts()
    is_elsewhere = counts.index.get_level_values(-1).duplicated(keep=False)
    if ((counts == 1) & is_elsewhere).sum() > UNSEEN_SHARE * len(labels):
        return True
    sizes, repeats = np.unique(tasks.size(), return_counts=True)
    absent = (1 - labels.value_counts(normalize=True).to_numpy()) ** sizes[:, None]
    return bool(tasks.nunique().sum() >= 0.85 * repeats @ (1 - absent).sum(1))
