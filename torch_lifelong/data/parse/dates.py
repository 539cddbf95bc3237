"""Dates as people write them."""

import re
from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd

from torch_lifelong.data.parse import numbers
from torch_lifelong.data.parse.cells import Column, is_missing, mostly, refuse
from torch_lifelong.notices import warn

ORDERS = ("day_first", "month_first", "year_first")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ENDS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})(?:{_ENDS})?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_TIME = r"(?:(?:,? +(?:at |- )?|[T_]|:(?=\d\d:\d\d:))(?P<time>\d.*))?"
_YEAR, _FULL_YEAR = r"(?P<year>\d\d(?:\d\d)?)", r"(?P<year>(?:1[89]|2[01])\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:?\d\d)?)?"
_COMPACT = rf"{_FULL_YEAR}(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"
_FIGURES = rf"{_WEEKDAY}(?P<day>\d\d?)(?:[-/]|\. ?)(?P<month>\d\d?)(?:[-/]|\. ?){_YEAR}\.?{_TIME}"
# In these patterns the order of the parts is unambiguous. A period stands for its first day.
_CERTAIN = (
    rf"(?P<year>\d{{4}})(?:[-/年]|\. ?)(?P<month>\d\d?)(?:[-/月]|\. ?)(?P<day>\d\d?)[日.]?{_TIME}",
    rf"{_COMPACT}(?:[T _]?(?P<time>\d\d:?\d\d.*))?",
    rf"{_WEEKDAY}{_DAY}(?: of |[-/ ]?){_MONTH},?[-/ ]?{_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH}[-/ ] ?{_DAY}(?:, ?|[-/ ]){_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH}  ?{_DAY} (?P<time>\d\d?:.*) {_FULL_YEAR}",
    rf"{_FULL_YEAR}[-/ ]{_MONTH}(?:[-/ ]{_DAY}{_TIME})?",
    rf"{_MONTH}(?:, |[-/ ]?){_FULL_YEAR}",
    rf"{_MONTH}(?:-| ')(?P<year>\d\d)",
    rf"{_FULL_YEAR}(?:[-/](?=\d\d$)|m|年)(?P<month>0?[1-9]|1[0-2])月?",
    rf"(?P<month>0?[1-9]|1[0-2])[-/]{_FULL_YEAR}",
    rf"{_FULL_YEAR}[-/ ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[-/ ]?{_FULL_YEAR}",
    rf"{_FULL_YEAR}-?w(?P<week>\d\d)(?:-?(?P<day>[1-7]))?",
)
_ANY_ORDER = r"\d\d-\d\d-(?:[0-2]\d|3[01])\b"  # Such a date may also start with the year.
_ANY = re.sub(r"\(\?P<\w+>", "(?:", f"(?ai:{'|'.join([_FIGURES, *_CERTAIN])})")
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_CLOCK = re.compile(
    r"(\d\d?)[:.h]?([0-5]\d)(?:[:.]?([0-5]\d(?:[.,]\d+)?))? ?"
    rf"(?:(?:UTC|GMT)? ?([+-])(\d\d?):?([0-5]\d)?|({'|'.join(_ZONES)}))?",
    re.ASCII,
)
# The factor and offset that give days since 1970, from Excel serials, Unix seconds or milliseconds.
_COUNTS = ((1, -25_569), (1 / 86_400, 0), (1 / 86_400_000, 0))
MAX_LENGTH, DECADE_DAYS = 80, 3653


def looks_like_dates(column: Column, n_rows: int = 10_000) -> bool:
    """Tell whether most filled cells of the first rows hold dates, in any spelling."""
    if not column.is_text:
        return column.cells.dtype.kind == "M"
    head = column if len(column.cells) <= n_rows else Column(column.cells.head(n_rows))
    return mostly(head.text.str.slice(0, MAX_LENGTH), _ANY)


def are_compact(column: Column) -> bool:
    """Tell whether every number is a date such as 20240131."""
    if not (column.is_text or (column.cells.dtype.kind in "iuf" and (column.cells >= 18e6).any())):
        return False
    text = column.text.head(10_000)
    is_date = numbers.matches(text, _COMPACT)
    return bool(is_date.any() and (is_date | is_missing(text)).all())


def shown_order(text: pd.Series) -> str | None:
    """Return which comes first in dates such as 31/01/2024, if a day above 12 shows it."""
    spelled = pd.Series(text.unique())
    if spelled.str.match(_ANY_ORDER).any():
        return None
    matches = [_match(_FIGURES, cell) for cell in spelled[~numbers.matches(spelled, _ISO)]]
    for order, part in zip(ORDERS, ("day", "month"), strict=False):
        if any(match and int(match[part]) > 12 for match in matches):
            return order
    return None


def days(
    column: Column, order: str | None, usual: str | None = None, near: float | None = None
) -> np.ndarray:
    """Read dates as days since 1970, with NaN where one is missing.

    Args:
        column: Its name and index are quoted in errors.
        order: One of ``ORDERS``; by default, the order that the column shows.
        usual: The order to assume if the column shows none.
        near: A day from training. A plain number is read in the unit that puts it near this day.
    """
    text = column.text
    codes, distinct = pd.factorize(text)
    spelled = pd.Series(distinct)
    is_iso, is_empty = numbers.matches(spelled, _ISO), is_missing(spelled).to_numpy(bool)
    dates = pd.to_datetime(spelled.where(is_iso), format="ISO8601", utc=True, errors="coerce")
    elapsed = dates.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
    seconds = elapsed / np.timedelta64(1, "s")
    if (rest := np.isnan(seconds) & ~is_empty).any():
        if (order := order or shown_order(spelled) or usual) is None:
            problem = f"can be read in several ways. Set data.dates to one of {', '.join(ORDERS)}"
            refuse(text, np.array(list(map(_is_unclear, spelled)))[codes], problem)
        if numbers.matches(spelled[rest], r"\pL{3}-(?:[012][0-9]|3[01])").all():
            first = spelled[rest].iloc[0]
            warn(
                "month_and_year",
                f"Column {column.name!r}: {first!r} is read as a month and a year, not a day.",
                column=column.name,
            )
        seconds[rest] = [_seconds(cell, order, near) for cell in spelled[rest]]
    refuse(
        text,
        (np.isnan(seconds) & ~is_empty)[codes],
        "is not a date like the others. Write it as 2024-01-31, or list the column in data.ignore",
    )
    return seconds[codes] / 86_400


def _match(pattern: str, cell: str) -> re.Match[str] | None:
    return (
        re.fullmatch(pattern, cell, re.IGNORECASE | re.ASCII) if len(cell) <= MAX_LENGTH else None
    )


def _is_unclear(cell: str) -> bool:
    match = _match(_FIGURES, cell)
    return bool(match and (int(match["day"]) != int(match["month"]) or re.match(_ANY_ORDER, cell)))


def _seconds(cell: str, order: str | None, near: float | None) -> float:
    cell = re.sub("[\u00a0\u202f]", " ", cell)
    if match := _match(_FIGURES, cell):
        parts, first = match.groupdict(), (order or "day").removesuffix("_first")
        parts["day"], parts[first] = parts[first], parts["day"]
    elif match := next(filter(None, (_match(pattern, cell) for pattern in _CERTAIN)), None):
        parts = match.groupdict()
    elif near is not None and _match(r"\d+(?:\.\d+)?", cell):
        counts = (float(cell) * unit + start for unit, start in _COUNTS)
        return next((86_400 * count for count in counts if abs(count - near) < DECADE_DAYS), np.nan)
    else:
        return np.nan
    with suppress(ValueError):
        return 86_400 * (_day(parts) - date(1970, 1, 1)).days + _time(parts.get("time") or "0:00")
    return np.nan


def _day(parts: dict[str, str]) -> date:
    year, day = int(parts["year"]), int(parts.get("day") or 1)
    if len(parts["year"]) <= 2:  # This is the POSIX rule.
        year += 1900 if year >= 69 else 2000
    if "week" in parts:
        return date.fromisocalendar(year, int(parts["week"]), day)
    if "quarter" in parts:
        return date(year, 3 * int(parts["quarter"]) - 2, 1)
    month = parts["month"].lower()
    return date(year, int(month) if month.isdigit() else MONTHS.index(month) + 1, day)


def _time(clock: str) -> float:
    clock = numbers.in_24_hours(clock)
    match = _CLOCK.fullmatch(f"{clock}:00" if len(clock) <= 2 else clock)
    if not match or (int(match[1]), int(match[2])) > (24, 0):
        raise ValueError(clock)
    hours, minutes, seconds, sign, *offset, zone = match.groups()
    offset_seconds = sum(
        int(f"{sign}{part}") * unit for part, unit in zip(offset, (3600, 60), strict=True) if part
    )
    local = 3600 * int(hours) + 60 * int(minutes) + float((seconds or "0").replace(",", "."))
    return local - offset_seconds - 3600 * _ZONES.get(zone, 0)
