"""Telling a stray quote, which swallows the rows below it, from a text of several lines."""

import re
from collections.abc import Callable
from functools import cache

import pandas as pd

from torch_lifelong.data.parse.cells import MISSING_WORDS, Column
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.errors import InputError

ADVICE = "Close that quote, or set data.quotes=false to read all quotes as ordinary characters."
# From this many lines on, their categories need not occur in the other rows.
MANY_LINES = 4
_FIGURE = re.compile(r"\W{0,3}\d[\w\W]{0,30}")


def refuse_swallowed_rows(rows: pd.DataFrame, separator: str) -> None:
    """Refuse a cell whose lines have the cells of rows, with figures and categories in place."""
    width = rows.shape[1]

    @cache
    def check_of(index: int) -> tuple[Callable[[str], object] | None, bool]:
        """Return a test of what the column holds, and whether that is figures."""
        column = Column(rows.iloc[:, index])
        if column.looks_numeric or looks_like_dates(column, 200):
            return _FIGURE.fullmatch, True
        values = set(column.text)
        return values.__contains__ if len(values) <= (len(rows) + 1) / 2 else None, False

    def are_rows(lines: list[list[str]], quoted: int) -> bool:
        verdicts = []
        for index in set(range(width)) - {quoted}:
            check, has_figures = check_of(index)
            cells = [line[index].strip() for line in lines]
            cells = [cell for cell in cells if cell.lower() not in MISSING_WORDS]
            if check and cells:
                fits = sum(bool(check(cell)) for cell in cells) > 0.75 * len(cells)
                if fits or has_figures or len(lines) < MANY_LINES:
                    verdicts.append(fits)
        return all(verdicts) if verdicts else len(lines) > 2 * MANY_LINES

    for index in range(width if width > 1 else 0):
        cells = rows.iloc[:, index]
        if not len(broken := rows[cells.str.contains("[\r\n]")]):
            continue
        for number, *row in broken.itertuples():
            # The other cells may hold separators within quotes of their own.
            row = [c if i == index else c.replace(separator, "") for i, c in enumerate(row)]
            text = [line for line in separator.join(row).splitlines() if line.strip()]
            lines = [line.split(separator.strip(" ") or None) for line in text]
            whole = [line for line in lines if len(line) >= width and not any(line[width:])]
            if len(whole) > max(1, 0.75 * len(lines)) and are_rows(whole, index):
                raise InputError(
                    f"a quote in row {number} runs over {len(lines) - 1} more lines, which look "
                    f"like rows. {ADVICE} If those lines are one text, set data.quotes=true."
                )
