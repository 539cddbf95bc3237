"""What a table's cells mean: names and numbers, however they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_lifelong.core.task import LARGEST
from torch_lifelong.data.parse import numbers, units
from torch_lifelong.errors import InputError, listing
from torch_lifelong.notices import warn

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", ".", "\\n")
# Among numbers or dates, these also stand for a missing value. Among categories they are levels.
_PLACEHOLDERS = (
    "--|---|----|\u2013|\u2014|\u2013\u2013|..|...|\u2026|*|**|***|??|???|_|__|/|:|x|xx|xxx|(x)|[x]|<na>|(na)|"
    "nat|n.a.|n.a|nd|n.d.|n/d|nr|n/r|tbd|missing|unknown|unk|undefined|no data|not available|"
    "not applicable|not recorded|not reported|not measured|(blank)|(null)"
)
NO_NUMBER = frozenset([*MISSING_WORDS, *_PLACEHOLDERS.split("|")])
_NO_NUMBER = pa.array(sorted(NO_NUMBER), pa.large_string())
MAX_CODES = 12  # A column with more distinct values is not read as codes.
_RANGE = r"[0-9]-|[0-9]+ ?(?:-|\x{2013}|to) ?[0-9]+"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")  # such as #DIV/0!
_DATE = (
    r"[0-9]{1,4}(?:[-/][0-9]{1,2}[-/]|\.[0-9]{1,2}\.|[- ][A-Za-z]{3,9}[- ])[0-9]{1,4}(?:[ T].*)?"
)
_DOTTED_START = re.compile(r"\d\d?\.[0-5]\d(?:\.\d\d)?").fullmatch
_WHOLE = pc.MatchSubstringOptions(r"^(?:-?\d+\.0)?$")
NUMBER_ADVICE = (
    "Correct or empty the cell, set the decimal mark in data.decimal, "
    "list the column in data.categorical or data.ignore, or list the value in data.missing"
)
Period: TypeAlias = Literal["", "hour", "week", "month", "quarter", "fiscal_year"]
Parsed = TypeVar("Parsed", np.ndarray, pd.Series)


class Locale(NamedTuple):
    """How a table writes numbers and dates. ``None`` means that this is not known."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None
    grouped: tuple[str, ...] = ()  # the plain names of columns whose points mark thousands
    period: Period = ""  # what the user says that a code such as 202401 means
    time_period: Period = ""  # the same for the time, or else what all of its rows show
    literal: tuple[str, ...] = ()  # the plain names of columns whose missing codes are all declared

    def decimal_of(self, column: "Column") -> str | None:
        """Return a column's decimal mark."""
        return "," if self.grouped and plain_name(column.name) in self.grouped else self.decimal

    def numbers(self, column: "Column", advice: str = NUMBER_ADVICE) -> np.ndarray:
        """Read a column of numbers. ``read_numbers`` describes ``advice``."""
        return column.parsed(read_numbers, self.decimal_of(column), advice)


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
    def is_marked(self) -> bool:
        """Whether any cell is more than a plain number, as by having a unit."""
        if not self.is_text:
            return False
        return self.is_dotted_clock or not self.parsed(_is_plain).all()

    @cached_property
    def is_dotted_clock(self) -> bool:
        """Whether the cells are times of day that are written with points."""
        text = self.text.head(10_000)
        if not any(_DOTTED_START(cell) for cell in text.head(20).tolist()):
            return False
        return numbers.are_dotted_clocks(text[~has_no_number(text)])

    @property
    def bare(self) -> pd.Series:
        """The cells as text, without any units, currencies and percent signs."""
        return self.parsed(_bare) if self.is_marked else self.text

    @cached_property
    def has_serials(self) -> bool:
        """Whether it has dates, and otherwise only a spreadsheet's serial numbers of days."""
        text = self.text.head(10_000)
        if not (is_serial := numbers.matches(text, numbers.SERIAL)).any():
            return False
        others = text[~is_serial & ~has_no_number(text)]
        return bool(len(others) and numbers.matches(others, _DATE).all())

    @cached_property
    def looks_numeric(self) -> bool:
        """Whether most of the cells that are filled hold numbers."""
        if not self.is_text or isinstance(self.cells.dtype, pd.CategoricalDtype):
            return self.cells.dtype.kind in "iufm"
        if not numbers.matches(text := self.text.head(10_000), numbers.HAS_DIGIT).any():
            return False  # This avoids compiling the long patterns.
        if mostly(text, "[A-Za-z]{2,3}[0-9]+"):  # Codes such as RM1 or rs7412 are not money.
            return False
        if self.is_dotted_clock or self.has_serials:
            return self.is_dotted_clock
        text = numbers.bare(units.split(text)[0])
        plain = text[~numbers.is_bound(text)]  # Bounds count only among plain numbers.
        is_varied = len(plain) == len(text) or plain[~is_missing(plain)].nunique() > 1
        return is_varied and mostly(plain, rf"(?:{numbers.ANY})(?: ?[CD]R)?")


def _is_plain(column: Column) -> np.ndarray:
    return numbers.matches(column.text, f"{numbers.PLAIN}|NA|N/A|NaN|nan|null|NULL")


def _bare(column: Column) -> pd.Series:
    text = numbers.undotted(column.text) if column.is_dotted_clock else column.text
    return numbers.bare(units.split(text)[0])


def are_codes(column: Column) -> bool:
    """Tell whether a column has few values, and a word or range too common to be a typo."""
    if not column.is_text or column.text.head(1000).nunique() > MAX_CODES:
        return False
    if len(counts := column.text.value_counts()) > MAX_CODES:
        return False
    values = numbers.bare(units.split(counts.index.to_series())[0])
    is_code = numbers.matches(values, rf".*\pL.*|{_RANGE}")
    # Beside a few whole numbers X is a code of its own, as in 1, X, 2.
    is_code &= ~has_no_number(values) | numbers.matches(values, "[Xx]")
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


def has_no_number(text: pd.Series) -> np.ndarray:
    """Mark the cells that stand for a missing number or date, such as ``NA``, ``--`` or ``X``."""
    lower = pc.utf8_lower(pa.array(text.array, pa.large_string()))
    return np.array(pc.is_in(lower, _NO_NUMBER), bool)


def shown_decimal(columns: Iterable[Column]) -> str | None:
    """Return the decimal mark that these columns clearly use, unless they show none or both."""
    marks = set()
    for column in (column for column in columns if column.is_text and column.looks_numeric):
        text = column.bare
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
            plain = typed.mask(has_no_number(typed)).astype("float64[pyarrow]")
            return plain.to_numpy(np.float64, na_value=np.nan)
    text, missing = numbers.bare(typed), has_no_number(typed)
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
        refuse(text, numbers.matches(text, "(?:2[5-9]|[3-5][0-9]):[0-9]+"), numbers.UNCLEAR_CLOCK)
    codes, distinct = pd.factorize(text)
    values = np.array(list(map(numbers.seconds, distinct)))[codes]
    refuse(text, np.isnan(values) & ~has_no_number(text), "is not a valid time")
    return values


def _refuse_mixed_currencies(typed: pd.Series) -> None:
    """Refuse two currency signs, or two codes. A sign and a code may mean the same currency."""
    signs = numbers.currencies(typed)
    for is_marked in (signs.str.len() == 1, signs.str.fullmatch("[A-Z]{3}|[€£₹]|.+\\$")):
        if is_marked.any() and (others := is_marked & (signs != signs[is_marked].iloc[0])).any():
            first = typed[is_marked].iloc[0]
            refuse(typed, others, f"is not in the currency of {first!r}. Convert them to one")


def mostly(text: pd.Series, pattern: str) -> bool:
    """Tell whether most of the filled cells match a pattern."""
    matches, lead = re.compile(pattern).fullmatch, 0
    for cell, count in Counter(text.tolist()).items():
        if cell.lower() not in NO_NUMBER and not _SPREADSHEET_ERROR.fullmatch(cell):
            lead += count if matches(cell) else -count
    return lead > 0
