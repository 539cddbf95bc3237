"""Joining the files or sheets of one table."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from torch_lifelong.data.io.frames import EXACT_BELOW
from torch_lifelong.data.parse.cells import Column, plain_name, read_numbers, shown_decimal
from torch_lifelong.data.table import Table, melt_hint, source_of, with_source
from torch_lifelong.errors import InputError, listing


def joined(tables: dict[str, pd.DataFrame], expect: Sequence[str]) -> pd.DataFrame:
    """Concatenate tables. A column that one of them lacks is empty in its rows."""
    marks = {file: shown_decimal(Table.of(table).columns) for file, table in tables.items()}
    if len(set(marks.values())) > 1:
        tables = tables | {f: _without_commas(tables[f]) for f in tables if marks[f] == ","}
    parsed = {file: Table.of(with_flat_index(table)) for file, table in tables.items()}
    columns = {}
    for name in all_names(tables, expect):
        parts = {file: table.column(name) for file, table in parsed.items() if name in table}
        cells = of_one_type(parts)
        like = next(iter(cells.values()))
        columns[name] = pd.concat(
            {f: cells[f] if f in cells else empty(like, t.rows.index) for f, t in parsed.items()}
        )
    first = next(iter(tables.values()))
    return with_source(pd.DataFrame(columns), source_of(first), several_files=True)


def all_names(tables: Mapping[str, pd.DataFrame], expect: Sequence[str]) -> list[str]:
    """List the tables' columns as they are first spelt. An expected one must be in all or none."""
    spellings: dict[str, str] = {}
    for table in tables.values():
        for name in filter(plain_name, map(str, table.columns)):
            spellings.setdefault(plain_name(name), name)
    names = {file: set(map(plain_name, table.columns)) for file, table in tables.items()}
    for name in filter(spellings.__contains__, map(plain_name, expect)):
        if lacking := [file for file in names if name not in names[file]]:
            hint = melt_hint(tables[lacking[0]]) or " Add it there, even if it is empty."
            raise InputError(f"There is no column {name!r} in {listing(lacking, 3)}.{hint}")
    return list(spellings.values())


def with_all_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return the columns of these names, with empty ones for those that the frame lacks."""
    table, blank = Table.of(frame), pd.Series(pd.NA, frame.index, "string")
    cells = {name: table.column(name).cells if name in table else blank for name in names}
    return with_source(pd.DataFrame(cells), source_of(frame))


def with_flat_index(table: pd.DataFrame) -> pd.DataFrame:
    """Name the rows of joined sheets by one level, so that a file's name can go before it."""
    if not source_of(table).several_files or table.index.nlevels == 1:
        return table
    index = [f"{row} of sheet {sheet!r}" for sheet, row in table.index]
    return with_source(table.set_axis(index), several_files=False)


def of_one_type(parts: Mapping[Any, Column]) -> dict[Any, pd.Series]:
    """Return the parts of a column in types that can be concatenated without changing a value."""
    cells = {key: part.cells for key, part in parts.items()}
    if len({part.dtype.kind for part in cells.values()}) == 1:
        return cells
    filled = {key: part for key, part in cells.items() if part.notna().any()}
    kinds = {part.dtype.kind for part in filled.values()}
    is_exact = all(
        part.dtype.kind not in "iu" or -EXACT_BELOW < part.min() <= part.max() < EXACT_BELOW
        for part in filled.values()
    )
    if len(kinds) == 1 or (kinds and kinds <= set("iuf") and is_exact):
        like = next(iter(filled.values()))
        return {key: filled.get(key, empty(like, part.index)) for key, part in cells.items()}
    # A whole number is spelt alike whether or not its column also has fractions.
    whole = r"^(-?\d+)\.0$"
    return {key: part.text.str.replace(whole, r"\1", regex=True) for key, part in parts.items()}


def empty(like: pd.Series, index: pd.Index) -> pd.Series:
    """Return missing cells of a type that holds all the values of ``like``."""
    dtype = like[:0].convert_dtypes().dtype if like.dtype.kind in "iub" else like.dtype
    return pd.Series(None, index, dtype)


def _without_commas(table: pd.DataFrame) -> pd.DataFrame:
    """Read a file's decimal commas now, as the other files do not show that mark."""
    table = table.copy()
    for index, column in enumerate(Table.of(table).columns):
        if column.is_marked and column.looks_numeric:  # Its units must stay, to be compared.
            text = column.text.str.replace(r"\.(\d{3})", r"\1", regex=True)
            table.isetitem(index, text.str.replace(r",(\d)", r".\1", regex=True))
        elif column.is_text and column.text.str.contains("[.,]").any():
            with suppress(InputError):  # it is not a column of numbers
                table.isetitem(index, read_numbers(column, ","))
    return table
