"""Whether a column holds numbers, dates or categories."""

from typing import Literal

import numpy as np

from torch_lifelong.data.encode.levels import flag_levels, mostly_differ
from torch_lifelong.data.parse import dates, periods, quantities
from torch_lifelong.data.parse.cells import MAX_CODES, Column, Locale, Period, are_codes, refuse


def type_of(
    column: Column, locale: Locale, *, is_time: bool
) -> tuple[Literal["number", "date", "category"], Period]:
    """Return a column's type, and the kind of period if it holds codes such as 202401."""
    if not _holds_numbers(column):
        if not dates.looks_like_dates(column):
            return "category", ""
        refuse(
            column.cells,
            [locale.period != "month" and dates.lack_years(column)],
            "may be a day without its year. Write the year in full, or if these are months, set "
            "data.dates=year_month",
        )
        return "date", ""
    if period := periods.shown_code(column, locale, is_time=is_time):
        return "date", period
    return "date" if dates.are_compact(column) else "number", ""


def _holds_numbers(column: Column) -> bool:
    if not column.looks_numeric or are_codes(column):
        return False
    if column.is_text and flag_levels(column):
        return bool(column.text.str.fullmatch(r"[^a-zA-Z]*|(?i:n/?a|nan|null|none)").all())
    if not (dimensions := quantities.dimensions(column)):
        return True
    # Sizes such as 500 g and 1 l are categories, and so are doses of which one is "none".
    n_distinct = column.text.nunique()
    if n_distinct <= MAX_CODES and (column.text.str.lower() == "none").any():
        return False
    return len(dimensions) == 1 or mostly_differ(n_distinct, len(column.text))


def rounding(values: np.ndarray, *, is_date: bool) -> float:
    """Return a tolerance if the values differ only by float64 or float32 rounding, else 0."""
    size, spread = float(np.abs(values).max()), float(np.ptp(values))
    if size < 1e-12:  # The residue of a subtraction has only a few binary digits.
        return 1e-12 if not (values * 2.0**64 % 1).any() else 0.0
    is_single = not is_date and spread < 5e-7 * size and (values % 1).any()
    if spread < 1e-13 * size or (is_single and len(np.unique(values)) <= 8):
        return max(2 * spread, 1e-13 * size)
    return 0.0
