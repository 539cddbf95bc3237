"""Periods that are written in figures alone: 202401, 20241, 2024013118 and 2023-24."""

import re
from datetime import date

import numpy as np
import pandas as pd

from torch_lifelong.data.parse import numbers
from torch_lifelong.data.parse.cells import Column, Locale, Period, has_no_number

# The values of data.dates that say what a code such as 202401 means.
SETTINGS: dict[str, Period] = {"year_week": "week", "year_month": "month"}
_YEAR, _MONTH = "(?:19|2[01])[0-9]{2}", "(?:0[1-9]|1[0-2])"
_CODES: dict[Period, str] = {
    "month": _YEAR + _MONTH,
    "week": f"{_YEAR}(?:[0-4][0-9]|5[0-3])",
    "quarter": f"{_YEAR}[1-4]",
    "hour": f"{_YEAR}{_MONTH}(?:0[1-9]|[12][0-9]|3[01])(?:[01][0-9]|2[0-4])",
}
_FISCAL = re.compile(rf"(?i:fy ?)?({_YEAR}) ?[-/\u2013] ?((?:19|2[01])?[0-9]{{2}})")
_WEEK_NAME = re.compile(r"(?i)week|woche|seman|semaine|(?<![a-z])(?:wk|[kcy]w|y+ww)(?![a-z])")
_PERIOD_NAME = re.compile(r"(?i)month|monat|mois|period|date|quarter|(?<![a-z])y+m+(?![a-z])")
_FIRST_ROWS, _LEAST_PERIODS = 20, 12


def shown_code(column: Column, locale: Locale, *, is_time: bool) -> Period:
    """Return the kind of period that a column's numbers are codes for, if they all are.

    Postcodes and amounts can look the same. So unless the column is the time, its name must be that
    of a period, or its codes must run through the turn of a year with few gaps.
    """
    if not (column.is_text or column.cells.dtype.kind in "iuf"):
        return ""
    first = column.cells.head(_FIRST_ROWS).tolist()
    if not any(re.fullmatch(r"\s*[12]\d{4,9}(?:\.0)?\s*", str(cell)) for cell in first):
        return ""
    if not _fitting(Column(column.cells.head(_FIRST_ROWS)).text):
        return ""
    text = pd.Series(column.text.unique())
    if not (fitting := _fitting(text := text[~has_no_number(text)])):
        return ""
    has_one_year, is_named_week = text.str[:4].nunique() == 1, _WEEK_NAME.search(column.name)
    period, declared = fitting[0], (is_time and locale.time_period) or locale.period
    if declared in fitting:
        period = declared
    elif period == "month" and is_named_week and has_one_year:
        period = "week"
    if period == "quarter" and has_one_year and not _PERIOD_NAME.search(column.name):
        return ""
    if is_time or is_named_week or _PERIOD_NAME.search(column.name):
        return period
    if has_one_year or len(text) < _LEAST_PERIODS:
        return ""
    steps = np.diff(np.sort([start(cell, period) for cell in text]))
    return period if steps.max() < 2.5 * np.median(steps) else ""


def _fitting(text: pd.Series) -> list[Period]:
    is_empty = has_no_number(text)
    return [kind for kind, code in _CODES.items() if (numbers.matches(text, code) | is_empty).all()]


def are_fiscal_years(text: pd.Series) -> bool:
    """Tell whether distinct cells are years such as 2023-24. Alone, 2011-12 is a month."""
    if not any(map(fiscal_year, text.head(_FIRST_ROWS))):
        return False
    filled = text[~has_no_number(text)]
    is_month = len(filled) == 1 and re.fullmatch(f"{_YEAR}[-/]{_MONTH}", filled.iloc[0])
    return not is_month and all(map(fiscal_year, filled))


def fiscal_year(cell: str) -> int | None:
    """Return the first of two years that follow each other, as in 2023-24 or 2023/2024."""
    match = _FISCAL.fullmatch(cell)
    return int(match[1]) if match and str(int(match[1]) + 1).endswith(match[2]) else None


def start(cell: str, period: Period) -> float:
    """Return the day since 1970 on which a period starts, or NaN if the cell is not of that kind.

    A fiscal year does not say its first month, so it stands for 1 January of its first year.
    """
    if period == "fiscal_year":
        year = fiscal_year(cell)
        return _days(date(year, 1, 1)) if year else np.nan
    if not (period and re.fullmatch(_CODES[period], cell)):
        return np.nan
    year, number = int(cell[:4]), int(cell[4:6])
    if period == "week":
        # Outside the ISO calendar, weeks 0 and 53 are the parts of a week at the turn of a year.
        n_weeks = date(year, 12, 28).isocalendar().week
        week = min(max(number, 0.5), n_weeks + 0.5)
        return _days(date.fromisocalendar(year, 1, 1)) + 7 * (week - 1)
    if period == "hour":
        return _days(date(year, number, 1)) + int(cell[6:8]) - 1 + int(cell[8:]) / 24
    return _days(date(year, 3 * number - 2 if period == "quarter" else number, 1))


def _days(day: date) -> int:
    return (day - date(1970, 1, 1)).days
