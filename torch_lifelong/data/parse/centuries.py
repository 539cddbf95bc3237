"""The century of years that are written with two digits."""

import re
from datetime import date

import numpy as np

POSIX = 2068  # By the POSIX rule, 68 is 2068 and 69 is 1969.
NEAR_YEARS, FAR_YEARS = 10, 50  # How far ahead dates commonly lie, and how far they rarely do.
_PAST = re.compile(r"(?i)birth|born|(?<![a-z])dob(?![a-z])|geburt|naissance|nacimiento")
_FUTURE = re.compile(r"(?i)expir|matur|(?<![a-z])due(?![a-z])")


def in_century(year: int, last_year: int) -> int:
    """Return the latest year that ends in these two digits and is not after ``last_year``."""
    return last_year - (last_year - year) % 100


def last_year_of(years: set[int], name: str) -> int:
    """Return the end of the hundred years in which a column's two-digit years are to lie.

    A round choice is preferred, so that it leaves room for later tables.

    Args:
        years: The column's years as they are written, with two digits or four.
        name: The column's name, which may say that its dates are past or to come.
    """
    now = date.today().year
    short = sorted(year for year in years if year < 100)
    placed = {year for year in years if year >= 100} | set(_placed(short, name, now))
    if not placed:
        return POSIX
    choices = [now + NEAR_YEARS, now, POSIX]
    if np.mean(list(placed)) >= 2000 and not _PAST.search(name):
        choices.insert(0, POSIX)
    choices += [-(-max(placed) // 10) * 10, max(placed)]
    is_inside = (last for last in choices if last - 100 < min(placed) and max(placed) <= last)
    return next(is_inside, now if _PAST.search(name) else POSIX)


def _placed(short: list[int], name: str, now: int) -> list[int]:
    """Put sorted two-digit years in their centuries, so that they lie close together."""
    if _PAST.search(name):
        return [in_century(year, now) for year in short]
    if _FUTURE.search(name):
        return [in_century(year, now + FAR_YEARS) for year in short]
    usual = [in_century(year, POSIX) for year in short]
    if max(usual, default=0) <= now + NEAR_YEARS:
        return usual
    gaps = np.diff([*short, short[0] + 100])
    if gaps.max() <= NEAR_YEARS:  # They fill a century, which can only be the past one.
        return [in_century(year, now) for year in short]
    last = in_century(short[int(gaps.argmax())], now + FAR_YEARS)
    if last - (100 - gaps.max()) > now + NEAR_YEARS / 2:
        last -= 100
    return [in_century(year, last) for year in short]
