"""From a path or a glob to one table."""

import csv
import glob
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from torch_lifelong.errors import InputError, InputWarning, listing
from torch_lifelong.limits import Limits
from torch_lifelong.tasks import cells
from torch_lifelong.tasks.formats import Reader

_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    SyntaxError,
    csv.Error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_table(
    path: str | Path,
    expect: Sequence[str] = (),
    encoding: str = "utf-8-sig",
    *,
    sheet: str | None = None,
    raw: bool = False,
    limits: Limits | None = None,
) -> pd.DataFrame:
    """Read delimited text, JSON Lines, xlsx, Parquet or ``.npz``.

    Text cells stay text. The index numbers the rows as a spreadsheet would, after the file's
    name if there are several.

    Args:
        path: A file, or a glob. An ending that names no other format means delimited text.
        expect: Column names, by which the header is told from any title above it.
        encoding: Of text files.
        sheet: Of a workbook; by default, the only one with the expected columns.
        raw: See ``from_arrays``.
        limits: On the decompressed size.
    """
    if not (files := matching_files(path)):
        raise InputError(f"There is no file {str(path)!r}.")
    reader = Reader(expect, encoding, sheet, raw, limits or Limits())
    tables = {str(file): table for file in files if not (table := _read(reader, file)).empty}
    if not tables:
        raise InputError(f"{str(path)!r} has no rows.")
    return _joined(tables, expect) if len(files) > 1 else tables[str(files[0])]


def matching_files(path: str | Path) -> list[Path]:
    """Return the file of this very name, or else those that it matches, in order of name."""
    place = Path(str(path)).expanduser()
    if place.exists():
        return [place]
    found = map(Path, glob.glob(str(place), recursive=True))  # noqa: PTH207
    # Excel keeps a `~$` file beside each one that is open.
    files = (each for each in found if each.is_file() and not each.name.startswith("~$"))
    return sorted(files, key=cells.natural_order)


def _read(reader: Reader, file: Path) -> pd.DataFrame:
    try:
        table = reader.read(file)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{str(file)!r} is not {reader.encoding} text. Name its encoding, as in "
            "data.encoding=cp1252 or data.encoding=utf-16."
        ) from error
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {str(file)!r}: {str(error).strip()}") from error
    table.attrs["folder"] = str(file.parent)
    return table


def _joined(tables: dict[str, pd.DataFrame], expect: Sequence[str]) -> pd.DataFrame:
    """Put tables end to end, under the first one's spelling of the columns that all have."""
    marks = {file: cells.shown_decimal(c for _, c in each.items()) for file, each in tables.items()}
    if len(set(marks.values())) > 1:
        tables |= {file: _without_commas(tables[file]) for file in tables if marks[file] == ","}
    held = {file: set(map(cells.plain_name, table.columns)) for file, table in tables.items()}
    everywhere, first = set.intersection(*held.values()), next(iter(tables.values()))
    for name in sorted(set.union(*held.values()) - everywhere - {""}):
        lacking = listing((file for file in held if name not in held[file]), 3)
        if name in map(cells.plain_name, expect):
            raise InputError(f"There is no column {name!r} in {lacking}.")
        warnings.warn(f"Column {name!r} is not in {lacking}, so it is left out.", InputWarning, 2)
    columns = {}
    for name in map(str, first.columns):
        if name and cells.plain_name(name) in everywhere:
            parts = {file: cells.find_column(table, name) for file, table in tables.items()}
            columns[name] = pd.concat(_of_one_type(parts))
    joined = pd.DataFrame(columns)
    joined.attrs = first.attrs | {"folder": None}  # each row's own is in the index
    return joined


def _of_one_type(parts: dict[str, pd.Series]) -> dict[str, pd.Series]:
    kinds = {part.dtype.kind for part in parts.values()}
    if len(kinds) == 1 or kinds <= set("iuf"):
        return parts
    # A whole number is spelt alike whether or not its column also has fractions.
    texts = {file: cells.texts(part) for file, part in parts.items()}
    return {
        file: each.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True) for file, each in texts.items()
    }


def _without_commas(table: pd.DataFrame) -> pd.DataFrame:
    """Read a file's decimal commas now, as the other files do not show that mark."""
    table = table.copy()
    for place, (_, column) in enumerate(list(table.items())):
        if column.dtype.kind == "O" and cells.texts(column).str.contains("[.,]").any():
            with suppress(InputError):  # it is not a column of numbers
                table.isetitem(place, cells.numbers(column, ","))
    return table
