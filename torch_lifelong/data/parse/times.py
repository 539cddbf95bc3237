"""A column of times, read together with other times that are to be compared with it."""

import numpy as np

from torch_lifelong.data.parse import dates, periods, quantities
from torch_lifelong.data.parse.cells import Column, Locale


def times_with(column: Column, locale: Locale, other: Column) -> tuple[np.ndarray, np.ndarray]:
    """Read a column of numbers or dates, and another in the same unit, century and time zone."""
    period = periods.shown_code(column, locale, is_time=True)
    if column.looks_numeric and not (period or dates.are_compact(column)):
        unit = quantities.shown_unit(column)
        times = quantities.read(column, locale.decimal_of(column), unit, None)
        known = times[~np.isnan(times)]
        usual = quantities.Usual.of(known) if len(known) else None
        return times, quantities.read(other, ".", unit, usual)
    order = locale.dates or dates.shown_order(column.text)
    calendar = dates.Calendar.of(column, order, period)
    times = column.parsed(dates.days, locale.dates, order, None, calendar)
    return times, dates.days(other, locale.dates, order, None, calendar)
