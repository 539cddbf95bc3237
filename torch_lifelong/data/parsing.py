"""What a table's cells mean: names and numbers, however they were typed."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torch_lifelong.core.task import LARGEST
from torch_lifelong.errors import InputError, suggestion

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", ".", "\\n")
_CLOCK = r"(?:\d+ days?,? )?\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+"
_CERTAIN_COMMA = r"[+-]?(?:[\d.]*\d,(?:\d\d?|\d{4,})|(?:0|\d{4,}|[\d.]*\.\d{3}),\d+)"


class Locale(NamedTuple):
    """How a table writes numbers and dates. ``None`` means that this is not known."""

    decimal: str | None = None  # the mark itself
    dates: str | None = None


def natural_order(name: object) -> list[Any]:
    """Return a key that sorts ``day2`` before ``day10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def row_name(label: Any) -> str:
    """Name a row by its index, which among several files is a pair."""
    is_pair = isinstance(label, tuple) and len(label) == 2
    return f"row {label[1]} of {label[0]!r}" if is_pair else f"row {label}"


def plain_name(name: object) -> str:
    """Drop the differences of case and spacing that do not make another name."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def find_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column of that name, or else the only one that differs just in case or spacing."""
    names = list(map(str, table.columns))
    indices = [index for index, found in enumerate(names) if found == name] or [
        index for index, found in enumerate(names) if plain_name(found) == plain_name(name)
    ]
    if not indices:
        raise InputError(f"The table has no column {name!r}. {suggestion(name, names)}")
    if len(indices) > 1:
        raise InputError(f"The table has {len(indices)} columns named {name!r}.")
    return table.iloc[:, indices[0]].rename(names[indices[0]])


def texts(column: pd.Series) -> pd.Series:
    """Return cells as trimmed text, empty where missing. If all end in ``.0``, they lose that."""
    text = column.astype("string").fillna("").str.strip()
    if text.str.fullmatch(r"(?:-?\d+\.0)?").all():
        return text.str.removesuffix(".0")
    if not text.str.isascii().all():
        text = text.str.normalize("NFC")
    return text


def is_missing(text: pd.Series) -> pd.Series:
    """Mark the cells that say that there is no value."""
    return text.str.lower().isin(MISSING)


def shown_decimal(columns: Iterable[pd.Series]) -> str | None:
    """Return the decimal mark that these columns plainly use, if there is one and only one."""
    marks = set()
    for column in filter(looks_numeric, (each for each in columns if each.dtype.kind == "O")):
        text = _bare(texts(column))
        if text.str.fullmatch(_CERTAIN_COMMA).any():
            marks.add(",")
        elif (text.str.contains(".", regex=False) & ~text.str.fullmatch(f"{_GROUPED}|\\.")).any():
            marks.add(".")
    return marks.pop() if len(marks) == 1 else None


def refuse_grouped(column: pd.Series) -> None:
    """Refuse a number such as 1.200, where a point may mark the thousands."""
    if column.dtype.kind == "O" and looks_numeric(column):
        complaint = (
            "may have a decimal point or a thousands point. Set data.decimal to point or comma"
        )
        refuse(column, _bare(texts(column)).str.fullmatch(_GROUPED), complaint)


def looks_numeric(column: pd.Series) -> bool:
    """Tell whether most of the cells that are filled hold numbers."""
    if column.dtype.kind != "O":
        return column.dtype.kind in "iufm"
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return mostly(_bare(texts(column.head(10_000))), f"{_grammar('.')}|{_grammar(',')}|{_CLOCK}")


def numbers(column: pd.Series, decimal: str | None) -> np.ndarray:
    """Read a column of numbers, with NaN where one is missing.

    Args:
        column: Its name and index are quoted in errors.
        decimal: The decimal mark. ``None`` means a point, unless a comma might be one.
    """
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "iufb":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        values = _parsed(texts(column), decimal)
    refuse(column, np.abs(values) >= LARGEST, f"is not a finite number below {LARGEST:g}")
    return values


def refuse(column: pd.Series, wrong: Any, complaint: str) -> None:
    """Raise for the first cell that ``wrong`` marks, naming its column and row."""
    indices = np.flatnonzero(np.asarray(wrong, dtype=bool))
    if len(indices):
        row, cell = column.index[indices[0]], str(column.iloc[indices[0]])
        raise InputError(f"Column {column.name!r}, {row_name(row)}: {cell!r} {complaint}.")


def _parsed(typed: pd.Series, decimal: str | None) -> np.ndarray:
    if decimal != ",":
        with suppress(ValueError):  # plain numbers need none of what follows
            plain = typed.mask(is_missing(typed)).astype("float64[pyarrow]")
            return plain.to_numpy(np.float64, na_value=np.nan)
    text = _bare(typed)
    if (clock := text.str.fullmatch(_CLOCK)).any() and (clock | is_missing(text)).all():
        return pd.to_timedelta(text.where(clock)).dt.total_seconds().to_numpy()
    if decimal is None and text.str.fullmatch(_CERTAIN_COMMA).any():
        decimal = shown_decimal([typed])
    missing = is_missing(text) & ((text != "") | (typed == ""))  # a sign alone is a unit
    refuse(
        typed,
        ~(missing | text.str.fullmatch(_grammar(decimal or "."))),
        "is not a number. Mend or empty the cell, name the decimal mark in data.decimal, "
        "or list the column in data.categorical or data.ignore",
    )
    if decimal is None and not text.str.contains(r"\.|,.*,").any():
        refuse(
            typed,
            text.str.contains(",", regex=False),
            "may have a decimal comma or a thousands comma. Set data.decimal to comma or point",
        )
    text = text.str.replace(r"[ '.]" if decimal == "," else r"[ ',]", "", regex=True)
    text = text.str.replace(",", ".", regex=False).mask(missing, "nan")
    values = np.array(text.to_numpy(object), dtype=np.float64)
    values[typed.str.endswith("%").to_numpy(bool)] /= 100
    return values


def _bare(text: pd.Series) -> pd.Series:
    """Strip currency and percent signs, and spell signs and spaces plainly."""
    if not text.str.contains(r"[^\w.,+-]").any():
        return text
    text = text.str.replace("[$€£¥₹₩₽%]", "", regex=True).str.replace("\u2212", "-", regex=False)
    text = text.str.replace("[\u00a0\u202f]", " ", regex=True).str.strip()
    return text.str.replace(r"^\(([\d., ]+)\)$", r"-\1", regex=True)


def _grammar(decimal: str) -> str:
    point, group = re.escape(decimal), "[ '.]" if decimal == "," else "[ ',]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    return rf"(?:[+-]?(?:{digits}|(?i:inf|infinity)))"


def mostly(text: pd.Series, pattern: str) -> bool:
    """Tell whether most of the cells that are filled match."""
    filled = text[~(is_missing(text) | text.str.fullmatch(r"#[A-Z/0]+[!?]"))]  # as in #DIV/0!
    return bool(2 * filled.str.fullmatch(f"(?:{pattern})").sum() > len(filled))


def rows_by_name(names: pd.Series) -> dict[str, np.ndarray]:
    """Return the positions of each name's rows, in order of first appearance."""
    codes, distinct = pd.factorize(names)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(distinct.tolist(), groups, strict=False))
