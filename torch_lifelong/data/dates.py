"""Dates as people write them."""

import re

import numpy as np
import pandas as pd

from torch_lifelong.data import parsing
from torch_lifelong.data.parsing import Column

ORDERS = ("day_first", "month_first", "year_first")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})[a-z]*\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d\d(?:\d\d)?)(?:,? (?P<time>.*))?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[T ].*)?|(?:19|20)\d\d-(?:0\d|1[012])"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_FIGURES = rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}"
_WORDS = (
    rf"{_WEEKDAY}{_DAY}[- ]{_MONTH},?[- ]{_YEAR}",
    rf"{_WEEKDAY}{_MONTH} {_DAY},? {_YEAR}",
    rf"(?P<day>){_MONTH}[- ](?P<year>\d{{4}})(?P<time>)",
)
_ANY_ORDER = r"\d\d-\d\d-(?:[0-2]\d|3[01])\b"  # which may also start with the year
_ANY = re.sub(r"\(\?P<\w+>", "(?:", f"(?i:{'|'.join([_YEAR_FIRST, _FIGURES, *_WORDS])})")


def looks_like_dates(column: Column, n_rows: int = 10_000) -> bool:
    """Tell whether most of the first rows that are filled hold dates, in any spelling."""
    if not column.is_text:
        return column.cells.dtype.kind == "M"
    head = column if len(column.cells) <= n_rows else Column(column.cells.head(n_rows))
    return parsing.mostly(head.text, _ANY)


def shown_order(text: pd.Series) -> str | None:
    """Return which comes first in dates such as 31/01/2024, if a day above 12 shows it."""
    spelled = pd.Series(text.unique())
    if spelled.str.match(_ANY_ORDER).any():
        return None
    shown = (_parts(spelled, _FIGURES)[["day", "month"]].astype(int) > 12).any()
    return next((order for order, found in zip(ORDERS, shown, strict=False) if found), None)


def days(column: Column, order: str | None, usual: str | None = None) -> np.ndarray:
    """Read dates as days since 1970, with NaN where one is missing.

    Args:
        column: Its name and index are quoted in errors.
        order: One of ``ORDERS``; by default, as the column shows.
        usual: The order to assume if it shows none.
    """
    text = column.text
    codes, distinct = pd.factorize(text)
    spelled = pd.Series(distinct).str.replace(r" (?:UTC|GMT)$", "", regex=True)
    figures = _parts(spelled, _FIGURES)
    order = order or shown_order(spelled) or usual
    if order is None:
        differ = figures["day"].astype(int) != figures["month"].astype(int)
        unclear = figures.index[differ | spelled[figures.index].str.match(_ANY_ORDER)]
        complaint = f"can be read in several ways. Set data.dates to one of {', '.join(ORDERS)}"
        parsing.refuse(text, np.isin(codes, unclear), complaint)
    elif order != "day_first":
        first = order.removesuffix("_first")
        figures = figures.rename(columns={"day": first, first: "day"})

    standard = spelled.where(spelled.str.fullmatch(f"(?:{_YEAR_FIRST})"))
    for parts in (figures, *(_parts(spelled, pattern) for pattern in _WORDS)):
        standard[parts.index] = [_standard(**each) for each in parts.to_dict("records")]
    dates = pd.to_datetime(standard, format="ISO8601", utc=True, errors="coerce")
    parsing.refuse(
        text,
        (dates.isna() & ~parsing.is_missing(spelled)).to_numpy(bool)[codes],
        "is not a date like the others. Write it as 2024-01-31, or list the column in data.ignore",
    )
    elapsed = dates.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
    return (elapsed / np.timedelta64(1, "s"))[codes] / 86_400


def _parts(text: pd.Series, pattern: str) -> pd.DataFrame:
    found = text.str.extract(f"^{pattern}$", flags=re.IGNORECASE)
    return found.dropna(subset="day").fillna("")


def _standard(year: str, month: str, day: str, time: str) -> str:
    if len(year) == 2:  # as POSIX has it
        year = ("19" if int(year) >= 69 else "20") + year
    if clock := re.fullmatch(r"(\d\d?)(:.*?) ?([ap])m", time.lower()):
        time = f"{int(clock[1]) % 12 + 12 * (clock[3] == 'p')}{clock[2]}"
    number = month if month.isdigit() else MONTHS.index(month.lower()) + 1
    return f"{year}-{number}-{day or 1} {time}".strip()
