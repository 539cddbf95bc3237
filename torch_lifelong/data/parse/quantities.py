"""Numbers in the unit of their column: percentages, money, measures and durations."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_lifelong.data.parse import numbers, units
from torch_lifelong.data.parse.cells import (
    NUMBER_ADVICE,
    Column,
    has_no_number,
    read_numbers,
    refuse,
)

# The forms of a duration, which is read as seconds. The form says what two parts mean.
HOURS, MINUTES, THREE_PARTS = DURATIONS = ("h:mm", "m:ss", "h:mm:ss")
NEVER_PLAIN = ("%", *DURATIONS)  # In these units, a plain number has several readings.
# These codes for a missing value are left as they are written, so that they can be recognised.
_CODES = (-999, -9999, -99_999)
USUAL_STD = 4  # A reading is plausible within this many standard deviations of the mean.


class Usual(NamedTuple):
    """The mean of a column's known values, and their standard deviation if that was kept."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, values: np.ndarray) -> "Usual":
        """Describe some values, none of which is missing."""
        return cls(float(values.mean()), float(values.std()) or None)

    @property
    def reach(self) -> float:
        """How far from the mean a plausible value may lie."""
        return USUAL_STD * (self.std or abs(self.mean) / 2)

    def holds(self, values: np.ndarray) -> bool:
        """Tell whether the median of some values is plausible."""
        return bool(abs(np.median(values) - self.mean) <= self.reach)


def shown_unit(column: Column) -> str:
    """Return the commonest unit of a column's cells. It is empty if they are plain numbers."""
    if column.cells.dtype.kind == "m":
        return THREE_PARTS
    if column.is_text and column.is_dotted_clock:
        return THREE_PARTS if numbers.matches(column.text, r".+\..+\..+").any() else HOURS
    if (written := _written(column)) is None:
        return ""
    counts = pd.Series(written[written != ""]).value_counts().sort_index()
    if (commonest := str(counts.idxmax())) in DURATIONS:
        return next(form for form in (MINUTES, HOURS, THREE_PARTS) if form in counts)
    named = units.named_in(column.name)
    return named if units.dimension(named) == units.dimension(commonest) else commonest


def lasting_unit(column: Column) -> str:
    """Return the unit that a column without one takes on from a later table, if any."""
    return "" if (unit := shown_unit(column)) in NEVER_PLAIN else unit


def in_words(unit: str | None) -> str | None:
    """Name the unit of the numbers that ``read`` gives."""
    if unit in NEVER_PLAIN:
        return "fractions (15% is 0.15)" if unit == "%" else "seconds"
    return unit or None


def dimensions(column: Column) -> set[str]:
    """Return what a column's units of measure are units of, such as mass."""
    measures = units.split(pd.Series(column.text.unique()))[1] if column.is_marked else None
    return set() if measures is None else set(map(units.dimension, set(measures) - {""}))


def read(column: Column, decimal: str | None, unit: str | None, usual: Usual | None) -> np.ndarray:
    """Read a column in one unit. Other units are converted if that is certain, or else refused.

    Args:
        column: Its name and index are quoted in errors.
        decimal: The decimal mark, as for ``read_numbers``.
        unit: As ``shown_unit`` gave it. Percentages are read as fractions, durations as seconds.
            With ``None``, the unit is not known, and the cells are read by ``read_numbers``.
        usual: What training showed, which may settle what a number without a unit means.
    """
    has_units = column.is_marked or column.cells.dtype.kind == "m"
    if unit is None or not (has_units or unit in (*NEVER_PLAIN, "m")):
        return column.parsed(read_numbers, decimal, NUMBER_ADVICE)
    return column.parsed(_durations if unit in DURATIONS else _measures, decimal, unit, usual)


def _measures(column: Column, decimal: str | None, unit: str, usual: Usual | None) -> np.ndarray:
    if (written := _written(column, unit)) is None:
        values = column.parsed(read_numbers, decimal, NUMBER_ADVICE)
        if unit not in ("%", "m"):
            return values
        written = np.full(len(values), "", object)
    else:
        measured = column.cells.dtype.kind != "m"
        stripped = Column(units.split(column.text, unit)[0]) if measured else column
        values = read_numbers(stripped, decimal)
    figures = np.where(written == "%", (100 * values).round(9), values)
    is_code = np.isin(figures, _CODES) & ((written == "") | (written == "%"))
    values, is_read = np.where(is_code, figures, values), ~np.isnan(values) & ~is_code
    is_bare, shown = is_read & (written == ""), pd.unique(written[is_read & (written != "")])
    unit = unit or _unit_of_plain_column(column, shown, has_bare=bool(is_bare.any()))
    for each in shown:
        rows = is_read & (written == each)
        values[rows] = _converted(column, rows, values[rows], each, unit, usual)
    known = usual or (Usual.of(values[is_read & ~is_bare]) if len(shown) else None)
    if unit == "m" and known:
        problem = "is far above the column's numbers, whose m may mean millions. Write it with m"
        refuse(column.cells, is_bare & may_be_in_full(values, known), problem)
    if unit == "%" and is_bare.any():
        values[is_bare] = _as_fractions(column, is_bare, values[is_bare], known)
    elif (
        not units.is_currency(unit) and set(shown) - {unit} and unit != units.named_in(column.name)
    ):
        refuse(column.cells, is_bare & bool(unit), "has no unit, among cells in several. Write one")
    return values


def has_unit(column: Column, unit: str) -> np.ndarray:
    """Mark the cells that are written with a unit, in a column that has this one."""
    written = _written(column, unit)
    return np.zeros(len(column.cells), bool) if written is None else written != ""


def may_be_in_full(values: np.ndarray, usual: Usual) -> np.ndarray:
    """Mark plain numbers that are nearer to a column such as ``4.8m`` if its m means millions."""
    return np.array(np.abs(values) > 1000 * (abs(usual.mean) + (usual.std or 0)))


def _written(column: Column, expected: str = "") -> np.ndarray | None:
    """Return each cell's unit, or ``None`` if no cell has one."""
    if column.cells.dtype.kind == "m":
        return np.full(len(column.cells), THREE_PARTS, object)
    if not column.is_marked:
        return None
    codes, distinct = pd.factorize(column.text)
    spelled, measures = units.split(pd.Series(distinct), expected)
    written = numbers.currencies(spelled).to_numpy(object, copy=True)
    for unit, pattern in (
        ("%", ".*%.*"),
        (THREE_PARTS, numbers.ANY_CLOCK),
        (HOURS, numbers.TWO_PARTS),
        (MINUTES, numbers.LAP),
    ):
        written[numbers.matches(spelled, pattern)] = unit
    if measures is not None:
        written = np.where(measures != "", measures, written)
    return written[codes] if (written != "").any() else None


def _unit_of_plain_column(column: Column, shown: np.ndarray, *, has_bare: bool) -> str:
    """Return the unit of a column that was learned without one, if this table settles it."""
    if len(shown) == 0 or shown[0] in NEVER_PLAIN:
        return ""
    if units.dimension(named := units.named_in(column.name)) == units.dimension(shown[0]):
        return named
    return str(shown[0]) if has_bare or units.is_currency(shown[0]) else ""


def _converted(
    column: Column,
    rows: np.ndarray,
    values: np.ndarray,
    written: str,
    unit: str,
    usual: Usual | None,
) -> np.ndarray:
    """Convert the values of some rows from the unit that they are written in, or refuse them."""
    if written == unit or units.is_same_currency(written, unit):
        return values
    measure = "s" if written in (MINUTES, THREE_PARTS) else written
    if units.dimension(measure) == units.dimension(unit):
        return units.converted(values, measure, unit)
    if written == "%" and not unit and usual:  # Training had either fractions or percentage points.
        as_points = usual.holds(100 * values)
        if (
            abs(usual.mean) <= 1
            and (usual.std or 0) <= 0.5
            and usual.holds(values)
            and not as_points
        ):
            return values
        if abs(usual.mean) > 2 and as_points:
            return 100 * values
    problem = f"is not in the column's unit, {unit}. Convert it, or list the column in data.ignore"
    if not unit:
        problem = "has a unit, but the column was learned without one. Write it as in training"
    elif units.is_currency(unit):
        problem = f"is not in the currency of the column, {unit}. Convert the amounts to that"
    refuse(column.cells, rows, problem)
    return values


def _as_fractions(
    column: Column, rows: np.ndarray, values: np.ndarray, usual: Usual | None
) -> np.ndarray:
    """Read plain numbers among percentages as fractions or as points, if only one is plausible."""
    if not (largest := np.abs(values).max()):
        return values
    if usual:
        limit = abs(usual.mean) + usual.reach
        if largest <= limit and (values % 1).any():
            return values  # A spreadsheet stores 15% as 0.15.
        if largest > max(1, 1.5 * limit) and usual.holds(values / 100):
            return values / 100
    is_unclear = rows.copy()
    is_unclear[rows] = values != 0
    problem = "may be a fraction or a percentage, in a column of percentages. Write it with %"
    refuse(column.cells, is_unclear, problem)
    return values


def _durations(column: Column, decimal: str | None, form: str, usual: Usual | None) -> np.ndarray:
    """Read a column of durations or times of day as seconds."""
    if column.cells.dtype.kind == "m":
        return read_numbers(column, decimal)
    text = column.text
    if column.is_text:
        are_day_fractions = numbers.matches(text, r"0\.[0-9]+|[^.]*").all()
        has_two_parts = form == HOURS and not are_day_fractions
        text = numbers.undotted(text, two_parts=has_two_parts)
    is_clock = numbers.matches(text, numbers.ANY_CLOCK)
    values = np.full(len(text), np.nan)
    if is_clock.any():
        values[is_clock] = _clocks(text[is_clock], form, usual)
    if (is_other := ~is_clock & ~has_no_number(text)).any():
        others = Column(column.cells[is_other])
        values[is_other] = seconds = _measures(others, decimal, "s", None)
        is_bare = is_other & ~np.isin(values, _CODES)
        if is_bare.any() and _written(others) is None and not (form == MINUTES and is_clock.any()):
            known = usual or (Usual.of(values[is_clock]) if is_clock.any() else None)
            # A spreadsheet stores a time as a fraction of a day.
            is_fraction = ((seconds >= 0) & (seconds < 1))[is_bare[is_other]].all()
            if is_fraction and (form == HOURS or (known and known.holds(86_400 * values[is_bare]))):
                values[is_bare] *= 86_400
            elif form == HOURS or (known and not known.holds(values[is_bare])):
                example = "01:46.70" if form == MINUTES else "14:30:00"
                refuse(column.cells, is_bare, f"is not a valid time, such as {example}")
    if form == HOURS and (usual or not numbers.matches(text, numbers.TWO_PARTS).any()):
        is_exact = (values > 0) & ~numbers.matches(text, numbers.TWO_PARTS)
        if is_exact.any() and _may_be_minutes(values[is_exact], usual):
            problem = "fits the column if its two parts were minutes and seconds, and not hours"
            refuse(column.cells, is_exact, f"{problem}. Write it as in training")
    return values


def _may_be_minutes(seconds: np.ndarray, usual: Usual | None) -> bool:
    """Tell whether durations suggest that a column learned as h:mm was written as m:ss."""
    if usual is None:
        return bool(np.median(seconds) < 3600)
    is_all_day = 9 < usual.mean / 3600 < 15 and 4 < (usual.std or 0) / 3600 < 9
    is_short = np.median(seconds) < usual.mean / 60**0.5  # halfway between the two readings
    return bool(is_short and usual.holds(60 * seconds) and not is_all_day)


def _clocks(text: pd.Series, form: str, usual: Usual | None) -> np.ndarray:
    """Read cells such as ``14:30``, whose two parts may also be minutes and seconds."""
    is_lap, is_short = (numbers.matches(text, each) for each in (numbers.LAP, numbers.SHORT_CLOCK))
    if form == HOURS:
        problem = "has minutes and seconds, but the column was learned as hours and minutes"
        refuse(text, is_lap, f"{problem}. Write all three parts, also in training")
    has_minutes = form == MINUTES or bool(is_lap.any())
    if is_short.any() and not has_minutes and form == THREE_PARTS:
        as_hours = read_numbers(Column(text[is_short]), None)
        has_minutes = not (usual and usual.holds(as_hours))
        if has_minutes and not (usual and usual.holds(as_hours / 60)):
            refuse(text, is_short, numbers.UNCLEAR_CLOCK)
    return read_numbers(Column(text.mask(is_short, text + ".0") if has_minutes else text), None)
