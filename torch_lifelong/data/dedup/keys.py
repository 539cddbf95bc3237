"""The key: the columns that identify a row within its task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.hashing import row_hashes
from torch_lifelong.data.parse import dates, periods
from torch_lifelong.data.parse.cells import Column, plain_name, refuse, row_name
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing

_LONG_FRACTION = r"^-?\d+\.\d{6,}$"  # a number with six or more decimal places


@dataclass(frozen=True)
class Key:
    """Hashes the key columns. Dates are compared as times, and the rest as text, with 7.0 as 7.

    Attributes:
        names: The key columns, without any that name the task.
        dates: The key columns that hold dates, each with its order of day and month.
        calendars: The fields of their ``Calendar``.
    """

    names: tuple[str, ...]
    dates: dict[str, str | None]
    calendars: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def fit(cls, table: Table, names: Sequence[str], time: str | None = None) -> Self:
        """Make the key of these columns, detecting which of them hold dates.

        Codes such as 202401 are dates only in the column that is the ``time``.
        """
        if not names:
            raise InputError("The key has only the task. Add a column that tells its rows apart.")
        orders, calendars = {}, {}
        for name in names:
            column, is_time = table.column(name), plain_name(name) == plain_name(time or "")
            period = periods.shown_code(column, table.locale, is_time=True) if is_time else ""
            if period or _has_dates(table, name) or (is_time and dates.are_compact(column)):
                orders[name] = table.locale.dates or dates.shown_order(column.text)
                calendars[name] = dates.Calendar.of(column, orders[name], period)._asdict()
        return cls(tuple(names), orders, calendars)

    def hashes(self, table: Table) -> np.ndarray:
        """Hash each row's key."""
        parts = []
        for name in self.names:
            column = table.column(name)
            refuse(column.cells, column.text == "", "is empty, but every row needs a key")
            if name in self.dates:
                calendar = dates.Calendar(**self.calendars.get(name, {}))
                days = column.parsed(
                    dates.days, table.locale.dates, self.dates[name], None, calendar
                )
                refuse(column.cells, np.isnan(days), "is not a valid date, which the key needs")
                parts.append((days * 86_400e3).round().astype(np.int64).view(np.uint64))
            else:
                parts.append(column.parsed(_normalised, table.locale.decimal))
        return row_hashes(parts)

    def codes(self, table: Table) -> np.ndarray:
        """Return each row's key hash as a float feature, or NaN if a key column is absent."""
        has_key = all(name in table for name in self.names)
        return as_codes(self.hashes(table)) if has_key else np.full(len(table), np.nan)

    def superseded(self, table: Table) -> np.ndarray:
        """Mark rows whose key comes again later, with the same values or in a later file."""
        index = table.rows.index
        files = index.get_level_values(0) if table.source.several_files else 0
        rows = pd.DataFrame({"task": table.names.to_numpy(), "key": self.hashes(table)})
        repeats = rows[rows.duplicated(keep=False)].index
        values = pd.util.hash_pandas_object(table.rows.iloc[repeats].astype(str), index=False)
        versions = rows.assign(file=files).loc[repeats].assign(values=values.to_numpy())
        versions = versions.drop_duplicates()
        clashes = versions[versions.duplicated(["task", "key", "file"], keep=False)]
        if len(clashes):
            clash = next(iter(clashes.groupby(["task", "key", "file"]).indices.values()))
            both = " and ".join(row_name(index[clashes.index[i]]) for i in clash[:2])
            raise InputError(
                f"In task {clashes['task'].iloc[clash[0]]!r}, {both} have the same "
                f"{listing(self.names)} but different values. The key must identify each row of a "
                "task: remove one of the two rows, or add a column to the key."
            )
        return rows.duplicated(keep="last").to_numpy()


def _normalised(column: Column, decimal: str | None) -> np.ndarray:
    """Return the cells as text in which equal numbers are spelt alike."""
    text = column.text
    if decimal == ",":
        text = text.str.replace(r"^(-?\d+),(\d+)$", r"\1.\2", regex=True)
    text = text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    return text.str.replace(_LONG_FRACTION, _rounded, regex=True).to_numpy(object)


def _rounded(number: re.Match[str]) -> str:
    """Round a long fraction, so that it hashes the same however many digits a file has kept."""
    n_whole_digits = len(number[0].partition(".")[0])
    return repr(round(float(number[0]), max(9 - n_whole_digits, 6)))


def as_codes(hashes: np.ndarray) -> np.ndarray:
    """Keep the top 52 bits of each hash, which a float64 holds exactly."""
    return (hashes >> np.uint64(12)).astype(np.float64)


def is_identifier(table: Table, name: str) -> bool:
    """Tell whether a key column is useless as a feature: it is not a date, and no value repeats."""
    return bool(table.column(name).text.is_unique) and not _has_dates(table, name)


def _has_dates(table: Table, name: str) -> bool:
    column = table.column(name)
    return not column.looks_numeric and dates.looks_like_dates(column)
