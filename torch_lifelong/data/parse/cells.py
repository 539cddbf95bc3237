"""What a table's cells mean: names and numbers, however they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_lifelong.core.task import LARGEST
from torch_lifelong.data.parse import numbers
from torch_lifelong.errors import InputError, listing
from torch_lifelong.notices import warn

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", ".", "\\n")
MAX_CODES = 12  # A column with more distinct values is not read as codes.
_RANGE = r"[0-9]-|[0-9]+ ?(?:-|\x{2013}|to) ?[0-9]+"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")  # such as #DIV/0!
_WHOLE = pc.MatchSubstringOptions(r"^(?:-?\d+\.0)?$")
NUMBER_ADVICE = (
    "Correct or empty the cell, set the decimal mark in data.decimal, "
    "list the column in data.categorical or data.ignore, or list the value in data.missing"
)
Parsed = TypeVar("Parsed", np.ndarray, pd.Series)


class Locale(NamedTuple):
    """How a table writes numbers and dates. ``None`` means that this is not known."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None
    grouped: tuple[str, ...] = ()  # the plain names of columns whose points mark thousands

    def numbers(self, column: "Column", advice: str = NUMBER_ADVICE) -> np.ndarray:
        """Read a column of numbers. ``read_numbers`` describes ``advice``."""
        is_grouped = self.grouped and plain_name(column.name) in self.grouped
        return column.parsed(read_numbers, "," if is_grouped else self.decimal, advice)


class Column:
    """A column's cells, and whatever has been parsed of them."""

    def __init__(self, cells: pd.Series) -> None:
        self.cells, self.name = cells, str(cells.name)
        self.is_text = cells.dtype.kind == "O"
        self.cache: dict[tuple[Any, ...], Any] = {}

    def parsed(self, parse: Callable[..., Parsed], *settings: Any) -> Parsed:
        """Return ``parse(self, *settings)``, a value per row, which is computed only once."""
        if (key := (parse, *settings)) not in self.cache:
            self.cache[key] = parse(self, *settings)
        return self.cache[key]

    @property
    def text(self) -> pd.Series:
        """The cells as trimmed text, empty where missing. A ``.0`` that all end in is dropped."""
        return self.parsed(trimmed)

    @cached_property
    def looks_numeric(self) -> bool:
        """Whether most of the cells that are filled hold numbers."""
        if not self.is_text or isinstance(self.cells.dtype, pd.CategoricalDtype):
            return self.cells.dtype.kind in "iufm"
        if not numbers.matches(text := self.text.head(10_000), numbers.HAS_DIGIT).any():
            return False  # This avoids compiling the long patterns.
        if mostly(text, "[A-Za-z]{2,3}[0-9]+"):  # Codes such as RM1 or rs7412 are not money.
            return False
        text = numbers.bare(text)
        plain = text[~numbers.is_bound(text)]  # Bounds count only among plain numbers.
        is_varied = len(plain) == len(text) or plain[~is_missing(plain)].nunique() > 1
        return is_varied and mostly(plain, rf"(?:{numbers.ANY})(?: ?[CD]R)?")


def are_codes(column: Column) -> bool:
    """Tell whether a column has few values, and a word or range too common to be a typo."""
    if not column.is_text or len(counts := column.text.value_counts()) > MAX_CODES:
        return False
    values = numbers.bare(counts.index.to_series())
    is_code = numbers.matches(values, rf".*\pL.*|{_RANGE}") & ~is_missing(values)
    is_code &= ~numbers.matches(values, numbers.ANY) & ~numbers.is_bound(values)
    return bool((is_code & (counts >= max(3, len(column.text) / 50))).any())


def natural_order(name: object) -> list[Any]:
    """Return a key that sorts ``day2`` before ``day10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def row_name(label: Any) -> str:
    """Name a row by its index, which is a pair of file and row if there are several files."""
    is_pair = isinstance(label, tuple) and len(label) == 2
    return f"row {label[1]} of {label[0]!r}" if is_pair else f"row {label}"


def plain_name(name: object) -> str:
    """Normalise a name's case and spacing, so that its spellings compare equal."""
    return _plain(str(name))


@lru_cache(4096)
def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def trimmed(column: Column) -> pd.Series:
    """Compute ``Column.text``."""
    # Arrow is called directly: on a small table, one pandas call costs as much as all of these.
    cells = column.cells
    is_plain = cells.dtype.kind in "iu" or isinstance(cells.dtype, pd.StringDtype)
    given = pa.array(cells.array if is_plain else cells.astype("string").array, from_pandas=True)
    array = pc.utf8_trim_whitespace(given.cast(pa.large_string()).fill_null(""))
    if pc.all(pc.match_substring_regex(array, options=_WHOLE)).as_py():
        array = pc.utf8_slice_codeunits(array, 0, -2)
    text = pd.Series(pd.arrays.ArrowStringArray(array), cells.index, name=cells.name, copy=False)
    return text if pc.all(pc.string_is_ascii(array)).as_py() else text.str.normalize("NFC")


def is_missing(text: pd.Series) -> pd.Series:
    """Mark the cells that are empty or hold a word such as ``NA``."""
    return text.str.lower().isin(MISSING_WORDS)


def shown_decimal(columns: Iterable[Column]) -> str | None:
    """Return the decimal mark that these columns clearly use, unless they show none or both."""
    marks = set()
    for column in (column for column in columns if column.is_text and column.looks_numeric):
        text = numbers.bare(column.text)
        if numbers.matches(text, numbers.CERTAIN_COMMA).any():
            marks.add(",")
        elif not numbers.matches(text, rf"[^.]*|{numbers.GROUPED}|\.|{numbers.ANY_CLOCK}").all():
            marks.add(".")
    return marks.pop() if len(marks) == 1 else None


def read_numbers(column: Column, decimal: str | None, advice: str = NUMBER_ADVICE) -> np.ndarray:
    """Read a column of numbers, with NaN where one is missing.

    Args:
        column: Its name and index are quoted in errors.
        decimal: The decimal mark. ``None`` means a point, unless a comma might be one.
        advice: The sentence that follows "is not a number" in the error, without its full stop.
            It may be empty.
    """
    cells = column.cells.dt.total_seconds() if column.cells.dtype.kind == "m" else column.cells
    if cells.dtype == np.float64:
        values = np.ascontiguousarray(cells.values)
    elif cells.dtype.kind in "iufb":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        values = _typed_numbers(column, decimal, advice)
    refuse(cells, np.abs(values) >= LARGEST, f"is not a finite number below {LARGEST:g}")
    return values


def refuse(column: pd.Series, is_wrong: Any, problem: str) -> None:
    """Raise an error that names the column, row and value of the first wrong cell."""
    if (marks := np.asarray(is_wrong, dtype=bool)).any():
        row, cell = column.index[marks.argmax()], str(column.iloc[marks.argmax()])
        raise InputError(f"Column {column.name!r}, {row_name(row)}: {cell!r} {problem}.")


def _typed_numbers(column: Column, decimal: str | None, advice: str) -> np.ndarray:
    typed = column.text
    if decimal != ",":
        with suppress(ValueError):  # Plain numbers need none of the steps below.
            plain = typed.mask(is_missing(typed)).astype("float64[pyarrow]")
            return plain.to_numpy(np.float64, na_value=np.nan)
    text, missing = numbers.bare(typed), is_missing(typed).to_numpy(bool)
    if (numbers.matches(text, numbers.ANY_CLOCK) | missing).all():
        return _seconds(text)
    steps = np.zeros(len(text))
    if (bounds := numbers.is_bound(text)).any():
        shown = listing(typed[bounds].unique(), 3)
        warn(
            "open_ended_numbers",
            f"Column {column.name!r} has open-ended numbers ({shown}). Each is read as the "
            "nearest value that it allows.",
            column=column.name,
        )
        text, steps = numbers.unbounded(text)
    if decimal is None and numbers.matches(text, numbers.CERTAIN_COMMA).any():
        decimal = shown_decimal([Column(typed)])
    refuse(
        typed,
        numbers.matches(text, "[0-9].*[0-9] ?[CD]R"),
        "is a credit or a debit, whose sign depends on the account. Write it with a sign",
    )
    refuse(
        typed,
        ~(missing | numbers.matches(text, numbers.grammar(decimal or "."))),
        f"is not a number. {advice}" if advice else "is not a number",
    )
    _refuse_mixed_currencies(typed)
    if decimal is None and not text.str.contains(r"\.|,.*,").any():
        refuse(
            typed,
            text.str.contains(",", regex=False),
            "may have a decimal comma or a thousands comma. Set data.decimal to comma or point",
        )
    text = text.str.replace(r"[ '.]" if decimal == "," else r"[ ',]", "", regex=True)
    text = text.str.replace(",", ".", regex=False).mask(missing, "nan")
    values = np.array(text.to_numpy(object), dtype=np.float64) + steps
    values[typed.str.contains("%", regex=False).to_numpy(bool)] /= 100
    return values


def _seconds(text: pd.Series) -> np.ndarray:
    if numbers.matches(text, ".*:.*:.*").any():
        problem = "may be hours and minutes, or minutes and seconds. Write all three parts"
        refuse(text, numbers.matches(text, "(?:2[5-9]|[3-5][0-9]):[0-9]+"), problem)
    codes, distinct = pd.factorize(text)
    values = np.array(list(map(numbers.seconds, distinct)))[codes]
    refuse(text, np.isnan(values) & ~is_missing(text), "is not a valid time")
    return values


def _refuse_mixed_currencies(typed: pd.Series) -> None:
    """Refuse two currency signs, or two codes. A sign and a code may mean the same currency."""
    units = numbers.currencies(typed)
    for is_marked in (units.str.len() == 1, units.str.fullmatch("[A-Z]{3}|[€£₹]|.+\\$")):
        if is_marked.any() and (others := is_marked & (units != units[is_marked].iloc[0])).any():
            first = typed[is_marked].iloc[0]
            refuse(typed, others, f"is not in the currency of {first!r}. Convert them to one")


def mostly(text: pd.Series, pattern: str) -> bool:
    """Tell whether most of the filled cells match a pattern."""
    matches, lead = re.compile(pattern).fullmatch, 0
    for cell, count in Counter(text.tolist()).items():
        if cell.lower() not in MISSING_WORDS and not _SPREADSHEET_ERROR.fullmatch(cell):
            lead += count if matches(cell) else -count
    return lead > 0
