"""The sets of rows that a spreadsheet's total may stand for, and their sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_lifelong.data.parse import numbers
from torch_lifelong.data.parse.cells import Column, shown_decimal

# A total's ordinary rows may share the value of any one of this many columns with it.
MAX_DIMENSIONS = 8


class Sums(NamedTuple):
    """For each candidate row, the sum and count of a set of other rows, and the sum of squares."""

    total: np.ndarray
    n_rows: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True)
class Layout:
    """Where a table's candidate totals stand.

    Attributes:
        rows: The positions of the candidates, in order.
        levels: ``(n_candidates,)``, equal for those whose word is in the same column.
        files: ``(n_rows,)``, the code of each row's file or sheet.
        dimensions: ``(n_rows,)`` each, the codes of columns that sort rows into groups, with -1
            where a cell is empty or has the word for a total.
        n_task_columns: How many of the first dimensions name the task.
    """

    rows: np.ndarray
    levels: np.ndarray
    files: np.ndarray
    dimensions: Sequence[np.ndarray]
    n_task_columns: int

    def sums(self, values: np.ndarray) -> Iterator[Sums]:
        """Yield the sums over each kind of set. ``values`` is NaN in rows that belong to none."""
        is_member = ~np.isnan(values)
        filled = np.where(is_member, values, 0)
        moments = np.stack([filled, is_member, filled**2])
        running = np.zeros((3, len(values) + 1), np.longdouble)
        np.cumsum(moments, axis=1, dtype=np.longdouble, out=running[:, 1:])
        for start, stop in self._runs():
            yield Sums(*(running[:, stop] - running[:, start]).astype(float))
        tasks = self.dimensions[: self.n_task_columns]
        singles = ([codes] for codes in self.dimensions[:MAX_DIMENSIONS])
        for dimensions in ([], tasks, self.dimensions, *singles):
            yield self._of_groups(moments, [self.files, *dimensions])
        if self.files.any():
            yield self._of_groups(moments, [])

    def _runs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows up to the nearest total, or total of the same level, on either side."""
        edges = np.flatnonzero(np.diff(self.files, prepend=-1, append=-1))
        for levels in (np.zeros_like(self.levels), self.levels):
            before, after = np.zeros_like(self.rows), np.zeros_like(self.rows)
            for level in np.unique(levels):
                rows = self.rows[levels == level]
                # Totals that follow each other, such as a sum and a mean, share their rows.
                firsts = rows[np.diff(rows, prepend=-2) > 1]
                ends = rows[np.diff(rows, append=rows[-1] + 2) > 1] + 1
                run = np.searchsorted(firsts, rows, "right") - 1
                before[levels == level] = np.append(0, ends)[run]
                after[levels == level] = np.append(firsts, len(self.files))[run + 1]
            file = np.searchsorted(edges, self.rows, "right")
            yield np.maximum(before, edges[file - 1]), self.rows
            yield self.rows, np.minimum(after, edges[file])

    def _of_groups(self, moments: np.ndarray, dimensions: Sequence[np.ndarray]) -> Sums:
        """Sum the rows that agree with each candidate wherever it has a value."""
        sums = np.zeros((3, len(self.rows)))
        patterns = np.zeros(len(self.rows), np.int64)
        for codes in dimensions:
            patterns = pd.factorize(2 * patterns + (codes[self.rows] >= 0))[0]
        for pattern in range(min(patterns.max() + 1, 2 * MAX_DIMENSIONS)):
            rows = self.rows[patterns == pattern]
            groups = np.zeros(len(self.files), np.int64)
            for codes in (codes for codes in dimensions if codes[rows[0]] >= 0):
                groups = pd.factorize(groups * (codes.max() + 2) + codes + 1)[0]
            sums[:, patterns == pattern] = [np.bincount(groups, m)[groups[rows]] for m in moments]
        return Sums(*sums)


def figures(column: Column, decimal: str | None) -> np.ndarray:
    """Read a column's numbers without their units, with NaN for every other cell."""
    if not column.is_text:
        cells = column.cells.dt.total_seconds() if column.cells.dtype.kind == "m" else column.cells
        values = cells.to_numpy(float, na_value=np.nan)
    else:
        text = numbers.bare(column.text).str.replace(r"(\d) ?[^\d.,]+$", r"\1", regex=True)
        mark = decimal or shown_decimal([column])
        has_comma = mark in (",", "comma") or (not mark and numbers.has_thousands_points(text))
        text = text.where(numbers.matches(text, numbers.grammar("," if has_comma else ".")), "nan")
        text = text.str.replace("[ '.]" if has_comma else "[ ',]", "", regex=True)
        values = np.array(text.str.replace(",", ".").to_numpy(object), float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def last_digit(values: np.ndarray) -> float:
    """Return the step to which values were rounded, such as 0.01, or 0 if they were not."""
    values = values[~np.isnan(values)][:10_000]
    for digits in range(7):
        if np.allclose(values, values.round(digits), 1e-7, 0):
            return 10.0**-digits
    return 0.0
