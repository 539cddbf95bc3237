"""Leaving out a spreadsheet's subtotals and totals.

A word such as "Total" only makes a row a candidate, as a real task or category may be so named.
The numbers decide: candidates are left out if they are sums or means of other rows, refused if
they only resemble totals, and otherwise kept.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_lifelong.data.encode.roles import Columns
from torch_lifelong.data.encode.sums import Layout, figures, last_digit
from torch_lifelong.data.headings import MAX_LENGTH, MEAN_WORDS, TOTAL_WORDS, total_in
from torch_lifelong.data.parse.cells import Column, plain_name, row_name
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError

# The evidence, in nats, that rules out chance for rows with a word such as "total", for those with
# one such as "all", and for those with none or of a task that has been learned.
SUM_WORD_NATS, COMMON_WORD_NATS, WORDLESS_NATS = 3.0, 5.0, 12.0
NEAR = 0.1  # A number within this share of a sum may be a total of rows that have since changed.
MAX_COLUMNS = 20  # The most columns of numbers that are compared.


class Label(NamedTuple):
    """Rows that are candidates for one reason, and are judged together.

    ``kind`` is ``"sum"`` for a word such as "Total", ``"of"`` for "york total" where "york" is
    another value of the column, ``"blank"`` for an empty cell, and ``"other"`` for the rest.
    """

    column: Column
    kind: str
    rows: np.ndarray


class Fit(NamedTuple):
    """How well each candidate's value in one column agrees with the sums of other rows."""

    is_sum: np.ndarray  # of two rows or more
    is_near: np.ndarray
    nats: np.ndarray  # 0 unless it is a sum or a mean
    of_several: np.ndarray  # the same, but 0 where it merely equals one row


@dataclass(frozen=True)
class Totals:
    """Finds the totals of a table.

    Attributes:
        table: The rows, in the order in which they were saved.
        columns: Their roles.
        decimal: The user's decimal mark, if any.
        knows: Tells which of some tasks have been learned, and so are real.
        above: The sum of the target in any ordinary rows that came before the table.
    """

    table: Table
    columns: Columns
    decimal: str | None
    knows: Callable[[list[str]], list[bool]]
    above: float = 0.0

    def marks(self, judged: slice = slice(None)) -> np.ndarray:
        """Mark the totals, and refuse any of the ``judged`` rows that only resemble one."""
        marks, labels = np.zeros(len(self.table), bool), self._labels
        doubtful: list[Label] = []
        # Candidates that prove to be real rows count towards the sums in a second round.
        for _ in range(2):
            if not labels:
                break
            layout, kept, doubtful = self._layout(labels), [], []
            fits = [self._fit(layout, values) for values in self._numbers]
            for label in labels:
                at = np.searchsorted(layout.rows, label.rows)
                parts = [Fit(*(part[at] for part in fit)) for fit in fits]
                if self._are_totals(label, parts):
                    marks[label.rows] = True
                    kept.append(label)
                elif self._resemble_totals(label, parts):
                    doubtful.append(label)
            if len(kept + doubtful) == len(labels):
                break
            labels = kept + doubtful
        if self._labels:
            marks |= self._grand_total(marks)
        is_judged = np.zeros(len(marks), bool)
        is_judged[judged] = True
        for label in doubtful:
            if len(rows := label.rows[(is_judged & ~marks)[label.rows]]):
                raise InputError(self._refusal(label.column, rows[0]))
        return marks

    @property
    def has_candidates(self) -> bool:
        """Whether any row may be a total."""
        return bool(self._labels)

    @cached_property
    def target(self) -> np.ndarray:
        """The target's numbers, which are all NaN if it holds labels."""
        column = self.table.column(self.columns.target)
        is_numeric = column.looks_numeric and self.columns.kind not in ("binary", "multiclass")
        return figures(column, self.decimal) if is_numeric else np.full(len(self.table), np.nan)

    @cached_property
    def _others(self) -> list[Column]:
        """The columns other than the target and raw inputs, with those of the task first."""
        tasks = [self.table.column(name) for name in self.columns.task_columns]
        taken = [*tasks, self.table.column(self.columns.target)]
        raw = plain_name(self.columns.input or "\0")
        rest = (column for column in self.table.columns if column not in taken)
        return tasks + [column for column in rest if plain_name(column.name) != raw]

    @cached_property
    def _labels(self) -> list[Label]:
        labels = [label for column in self._others if column.is_text for label in _worded(column)]
        labels = [
            each for each in labels if each.kind != "other" or not self._is_declared(each.column)
        ]
        worded = np.concatenate([np.empty(0, int), *(label.rows for label in labels)])
        for column in self._others[len(self.columns.task_columns) :]:
            if 0 < (blank := _is_blank(column)).sum() <= len(blank) / 3 and not self._is_declared(
                column
            ):
                blank[worded] = False
                sizes = np.abs(self.target)
                inside, outside = (sizes[rows & ~np.isnan(sizes)] for rows in (blank, ~blank))
                if len(inside) and len(outside) and np.median(inside) > 1.5 * np.median(outside):
                    labels.append(Label(column, "blank", np.flatnonzero(blank)))
        return labels

    @cached_property
    def _numbers(self) -> list[np.ndarray]:
        """The target, and then other columns of numbers."""
        others = self._others[len(self.columns.task_columns) :]
        numeric = [column for column in others[: 5 * MAX_COLUMNS] if column.looks_numeric]
        return [self.target, *(figures(column, self.decimal) for column in numeric[:MAX_COLUMNS])]

    def _layout(self, labels: list[Label]) -> Layout:
        levels, n_tasks = np.full(len(self.table), -1), len(self.columns.task_columns)
        for label in labels:
            levels[label.rows] = self._others.index(label.column)
        is_candidate, dimensions = levels >= 0, []
        for index, column in enumerate(self._others[: n_tasks + MAX_COLUMNS]):
            codes = np.where(_is_blank(column), -1, pd.factorize(column.text)[0])
            for label in (label for label in labels if label.column is column):
                codes[label.rows] = -1
            # A column of amounts has sums in these rows, which do not recur as categories do.
            used = codes[is_candidate & (codes >= 0)]
            recurs = len(used) and np.isin(used, codes[~is_candidate]).mean() > 0.9
            if index < n_tasks or (recurs and codes.max() < len(codes) / 2):
                dimensions.append(codes)
        index = self.table.rows.index
        files = np.zeros(len(index), int)
        if self.table.source.several_files and index.nlevels == 2:
            files = pd.factorize(index.get_level_values(0))[0]
        return Layout(
            np.flatnonzero(is_candidate), levels[is_candidate], files, dimensions, n_tasks
        )

    def _fit(self, layout: Layout, values: np.ndarray) -> Fit:
        stated, ordinary = values[layout.rows], values.copy()
        ordinary[layout.rows] = np.nan
        fit = Fit(*np.zeros((2, len(stated)), bool), *np.zeros((2, len(stated))))
        if np.isnan(ordinary).all():
            return fit
        is_target, size = values is self.target, np.abs(stated)
        shown, usual, noise = last_digit(stated), last_digit(ordinary), 1e-6 * size + 1e-300
        step = max(shown, usual)
        for total, count, squares in layout.sums(ordinary):
            mean = total / np.maximum(count, 1)
            spread = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
            # The rows may have been rounded after they were added up.
            slack = np.minimum(step * (1 + np.sqrt(count)) / 2, 0.01 * size) + noise
            is_sum = (np.abs(stated - total) <= slack) & (count > 0)
            if is_target and self.above:
                is_sum |= np.abs(stated - total - self.above) <= slack
            # The chance that an ordinary value would lie as close to the sum, or to the mean.
            scale = np.where(count > 1, spread + np.abs(stated - mean), np.nanstd(ordinary))
            is_telling = is_sum & (size > 0)
            chance = np.where(is_telling, np.maximum(2 * slack, step) / (3 * scale + noise), 1)
            if is_target:
                slack = (shown + (usual < 1) * usual / np.sqrt(np.maximum(count, 1))) / 2 + noise
                is_mean = (np.abs(stated - mean) <= slack) & (count > 1) & ~is_sum
                # An ordinary value is unlikely to have more digits than all the others.
                is_finer = 0 < shown < usual or shown == 0 < usual
                odds = 2 * slack / (spread + noise) / (20 if is_finer else 1)
                chance = np.where(is_mean, odds, chance)
            np.maximum(fit.nats, -np.log(chance), out=fit.nats)
            np.maximum(fit.of_several, -np.log(chance) * (count > 1), out=fit.of_several)
            fit.is_sum[is_sum & (count > 1)] = True
            is_apart = np.abs(stated - mean) > 2 * spread
            fit.is_near[(np.abs(stated - total) < NEAR * size) & (count > 1) & is_apart] = True
        return fit

    def _are_totals(self, label: Label, fits: list[Fit]) -> bool:
        is_stated = ~np.isnan(self.target[label.rows])
        are_sums = self.target[label.rows][is_stated].any() and fits[0].is_sum[is_stated].all()
        is_known = self._is_known_task(label) or self._is_declared(label.column)
        if are_sums and label.kind in ("sum", "of") and not is_known:
            return True
        if label.kind == "other":
            fits = [fit._replace(nats=fit.of_several) for fit in fits]
        has_target = bool(fits[0].nats[is_stated].all())
        if label.kind == "blank":  # Other rows may have an empty cell for another reason.
            return self._evidence(label, fits[:1]) > WORDLESS_NATS and has_target
        evidence = self._evidence(label, fits)
        if is_known:
            return evidence > WORDLESS_NATS and has_target
        if label.kind != "other":
            return evidence > SUM_WORD_NATS
        # Among many columns, one agrees by chance. So it counts only beside the target, or a sum.
        if not has_target:
            sums = [fit._replace(nats=fit.nats * fit.is_sum) for fit in fits]
            evidence = self._evidence(label, sums) - np.log(len(fits))
        return bool(evidence > (WORDLESS_NATS if _is_a_name(label) else COMMON_WORD_NATS))

    def _evidence(self, label: Label, fits: list[Fit]) -> float:
        """Add up the nats of the columns in which most of the rows are sums or means."""
        evidence = 0.0
        for fit, values in zip(fits, self._numbers, strict=False):
            stated, agrees = values[label.rows], fit.nats > 0
            # A mean rounds to a common value by chance, so those that disagree count against it.
            if agrees.any() and agrees.sum() >= (~np.isnan(stated)).sum() / 2:
                _, first = np.unique(stated[agrees], return_index=True)
                n_misses = (~np.isnan(stated) & ~agrees).sum()
                evidence += max(np.maximum(fit.nats[agrees][first] - 1, 0).sum() - 2 * n_misses, 0)
        return evidence

    def _resemble_totals(self, label: Label, fits: list[Fit]) -> bool:
        column, rows = label.column, label.rows
        is_task = column in self._others[: len(self.columns.task_columns)]
        has_target = ~_is_blank(self.table.column(self.columns.target))
        if not has_target[rows].any() or self._is_known_task(label) or self._is_declared(column):
            return False
        if label.kind == "blank":
            # Small whole numbers are often the sum of their neighbours.
            are_sums = len(rows) > 2 and fits[0].is_sum.mean() > 0.5
            return bool(are_sums and self._evidence(label, fits[:1]) > COMMON_WORD_NATS)
        if label.kind == "other":
            is_mean = re.fullmatch(MEAN_WORDS, plain_name(column.text.iloc[rows[0]]).rstrip(":"))
            is_near = len(rows) > 2 and fits[0].is_near.mean() > 0.75
            return bool(is_near or (is_mean and self._lack_values(label)))
        if label.kind == "of" or fits[0].is_near.mean() > 0.5 or self._lack_values(label):
            return True
        if column.looks_numeric or looks_like_dates(column):
            return True
        # They resemble totals if they are few, and far above their tasks' rows or at the very end.
        sizes = pd.Series(np.abs(self.target))
        ordinary = sizes.mask(sizes.index.isin(rows))
        tasks = pd.factorize(self.columns.names_in(self.table))[0]
        n_rows = np.bincount(tasks)
        if is_task:
            is_last = rows.tolist() == [len(sizes) - 1]
            is_large = (sizes[rows] > 2 * ordinary.max()).mean() > 0.5
            return bool(4 * len(rows) <= n_rows.max() and (is_last or is_large))
        is_large = (sizes > 2 * ordinary.groupby(tasks).transform("max"))[rows].mean() > 0.5
        return bool(is_large and 6 * len(rows) <= n_rows[np.unique(tasks[rows])].sum())

    def _is_declared(self, column: Column) -> bool:
        """Tell whether the user has said that a column's values are categories."""
        return plain_name(column.name) in map(plain_name, self.columns.categorical)

    def _is_known_task(self, label: Label) -> bool:
        if label.column not in self._others[: len(self.columns.task_columns)]:
            return False
        return all(self.knows(list(self.columns.names_in(self.table).iloc[label.rows].unique())))

    def _lack_values(self, label: Label) -> bool:
        """Tell whether the rows are all empty in a column that nearly all other rows fill."""
        ordinary = np.ones(len(self.table), bool)
        ordinary[np.concatenate([other.rows for other in self._labels])] = False
        blanks = map(_is_blank, self._others[len(self.columns.task_columns) :])
        return bool(ordinary.any()) and any(
            blank[label.rows].all() and blank[ordinary].mean() < 0.05 for blank in blanks
        )

    def _grand_total(self, marks: np.ndarray) -> np.ndarray:
        """Mark the largest value if it is the sum of all others, whatever else has its label."""
        values = np.where(marks | np.isnan(self.target), 0, self.target)
        row = int(np.abs(values).argmax())
        others, found = np.delete(values, row), np.zeros(len(marks), bool)
        if len(others) >= 5 and any(row in label.rows for label in self._labels):
            is_sum = np.isclose(values[row], others.sum() + self.above, 1e-6, 0)
            found[row] = is_sum and abs(values[row]) > 2 * np.abs(others).max()
        return found

    def _refusal(self, column: Column, row: int) -> str:
        cell = column.text.iloc[row]
        return (
            f"Column {column.name!r}, {row_name(self.table.rows.index[row])}: "
            f"{repr(cell) if cell else 'the empty cell'} seems to mark a spreadsheet's total, but "
            "such rows are not all sums or means of other rows. Remove them or, if they are real "
            f"rows, set data.categorical=[{column.name}] (in Python, categorical=)."
        )


def _worded(column: Column) -> Iterator[Label]:
    """Yield the groups of rows that have a word for a total in a column."""
    cells = pa.table([pa.array(column.text.array)], ["cells"])["cells"].combine_chunks()
    letters = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    if not len(letters) or letters.max() < ord("A"):  # Most columns of numbers stop here.
        return
    distinct = cells.unique()
    distinct = distinct.filter(pc.less_equal(pc.utf8_length(distinct), MAX_LENGTH))
    if len(distinct) > 200:  # Arrow is faster, once it has compiled the pattern.
        distinct = distinct.filter(pc.match_substring_regex(pc.utf8_lower(distinct), TOTAL_WORDS))
    totals = {cell: total for cell in distinct.to_pylist() if (total := total_in(cell))}
    if not totals:
        return
    codes, values = pd.factorize(column.text)
    names, groups = set(map(plain_name, values)), dict[tuple[str, str], int]()
    group_of = np.full(len(values), -1)
    for cell, code in zip(totals, values.get_indexer(list(totals)), strict=True):
        word, rest, means_sum = totals[cell]
        if means_sum and (not rest or rest in names):
            key = ("of" if rest else "sum", word)
        else:
            key = ("other", cell if len(totals) <= 200 else word)
        group_of[code] = groups.setdefault(key, len(groups))
    rows = np.flatnonzero(group_of[codes] >= 0)
    for (kind, _), group in groups.items():
        yield Label(column, kind, rows[group_of[codes[rows]] == group])


def _is_a_name(label: Label) -> bool:
    """Tell whether the word is part of a longer cell in a column of names, such as titles."""
    text = label.column.text
    total = total_in(text.iloc[label.rows[0]])
    return bool(total and total.rest and text.nunique() > max(20, len(text) / 2))


def _is_blank(column: Column) -> np.ndarray:
    return np.array(column.text == "" if column.is_text else column.cells.isna(), bool)
