"""The columns by which a row is known within its task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from torch_lifelong.data import dates, parsing
from torch_lifelong.data.hashing import row_hashes
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing

_LONG = r"^-?\d+\.\d{6,}$"


@dataclass(frozen=True)
class Key:
    """Dates are compared as moments, and all else as text, in which ``7.0`` is ``7``.

    Attributes:
        names: The columns, without any that name the task.
        dates: Those that hold dates, each with its order of day and month.
    """

    names: tuple[str, ...]
    dates: dict[str, str | None]

    @classmethod
    def fit(cls, table: Table, names: Sequence[str]) -> Self:
        """Find out which of the columns hold dates."""
        if not names:
            raise InputError("The key must tell a task's rows apart, so the task is not enough.")
        found = [name for name in names if _has_dates(table, name)]
        order = table.locale.dates
        orders = {name: order or dates.shown_order(table.column(name).text) for name in found}
        return cls(tuple(names), orders)

    def is_in(self, table: Table) -> bool:
        """Tell whether a table has all the columns."""
        return all(name in table for name in self.names)

    def hashes(self, table: Table) -> np.ndarray:
        """Hash each row's key."""
        parts = []
        for name in self.names:
            column = table.column(name)
            parsing.refuse(column.cells, column.text == "", "is no key, and every row needs one")
            if name in self.dates:
                days = column.parsed(dates.days, table.locale.dates, self.dates[name])
                parsing.refuse(column.cells, np.isnan(days), "is no date, which the key needs")
                parts.append((days * 86_400e3).round().astype(np.int64).view(np.uint64))
            else:
                text = column.text
                if table.locale.decimal == ",":
                    text = text.str.replace(r"^(-?\d+),(\d+)$", r"\1.\2", regex=True)
                text = text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
                parts.append(text.str.replace(_LONG, _rounded, regex=True).to_numpy(object))
        return row_hashes(parts)

    def codes(self, table: Table) -> np.ndarray:
        """Return the hashes as numbers that a float holds exactly."""
        return as_codes(self.hashes(table))

    def superseded(self, table: Table) -> np.ndarray:
        """Mark rows whose key comes again: with the same values, or in a later file."""
        index = table.rows.index
        files = index.get_level_values(0) if table.source.several_files else 0
        rows = pd.DataFrame({"task": table.names.to_numpy(), "key": self.hashes(table)})
        twins = rows[rows.duplicated(keep=False)].index
        values = pd.util.hash_pandas_object(table.rows.iloc[twins].astype(str), index=False)
        distinct = (
            rows.assign(file=files).loc[twins].assign(values=values.to_numpy()).drop_duplicates()
        )
        clashes = distinct[distinct.duplicated(["task", "key", "file"], keep=False)]
        if len(clashes):
            first, second = next(iter(clashes.groupby(["task", "key", "file"]).indices.values()))[
                :2
            ]
            both = " and ".join(parsing.row_name(index[clashes.index[i]]) for i in (first, second))
            raise InputError(
                f"In task {clashes['task'].iloc[first]!r}, {both} have the same "
                f"{listing(self.names)} but other values. The key must tell a task's rows apart: "
                "remove one of them, or add a column to the key."
            )
        marks: np.ndarray = rows.duplicated(keep="last").to_numpy()
        return marks


def _rounded(number: re.Match[str]) -> str:
    """Spell a long fraction alike, however many digits a spreadsheet has kept of it."""
    whole = len(number[0].partition(".")[0])
    return repr(round(float(number[0]), max(9 - whole, 6)))


def as_codes(hashes: np.ndarray) -> np.ndarray:
    """Keep 52 bits of each hash, as a float."""
    return (hashes >> np.uint64(12)).astype(np.float64)


def is_identifier(table: Table, name: str) -> bool:
    """Tell whether a column of the key is of no use as a feature, as no value of it recurs."""
    return bool(table.column(name).text.is_unique) and not _has_dates(table, name)


def _has_dates(table: Table, name: str) -> bool:
    column = table.column(name)
    return not column.looks_numeric and dates.looks_like_dates(column)
