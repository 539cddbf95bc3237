"""Read a path or a glob as one table. Each file's ending decides its format."""

import csv
import glob
import io
import json
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow.parquet

from torch_lifelong.core.inputs import names_an_image
from torch_lifelong.data.io import header, stats_formats
from torch_lifelong.data.parse.cells import (
    Column,
    natural_order,
    plain_name,
    read_numbers,
    shown_decimal,
)
from torch_lifelong.data.sources import from_arrays
from torch_lifelong.data.table import Table, source_of, with_source
from torch_lifelong.errors import InputError, listing, suggestion
from torch_lifelong.notices import warn
from torch_lifelong.utils.endings import is_parquet
from torch_lifelong.utils.limits import Limits

_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    EOFError,
    SyntaxError,
    csv.Error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)
WORKBOOK = (".xlsx", ".xlsm")
JSON = (".jsonl", ".ndjson", ".json")


def read_table(
    path: str | Path,
    expect: Sequence[str] = (),
    encoding: str = "utf-8-sig",
    *,
    sheet: str | None = None,
    raw: bool = False,
    limits: Limits | None = None,
) -> pd.DataFrame:
    """Read delimited text, JSON Lines, xlsx, Parquet, ``.npz``, or a file of Stata, SPSS or SAS.

    Text cells stay text. The index numbers the rows as a spreadsheet would, after the file's
    name if there are several.

    Args:
        path: A file, or a glob. An ending that names no other format means delimited text.
        expect: Column names, which help to tell the header from any title above it.
        encoding: The encoding of text files.
        sheet: A workbook's sheet; by default, the only one with the expected columns.
        raw: Whether images and texts in ``.npz`` stay whole, in the one column ``x``.
        limits: They bound the decompressed size.
    """
    if not (files := matching_files(path)):
        raise InputError(f"There is no file {str(path)!r}.")
    reader = Reader(expect, encoding, sheet, raw, limits or Limits())
    tables = {str(file): table for file in files if not (table := reader.read(file)).empty}
    if not tables:
        raise InputError(f"{str(path)!r} has no rows.")
    return joined(tables, expect) if len(files) > 1 else tables[str(files[0])]


def matching_files(path: str | Path) -> list[Path]:
    """Return the file with exactly this name, or else the glob's matches in order of name."""
    expanded = Path(str(path)).expanduser()
    if expanded.exists():
        return [expanded]
    matches = map(Path, glob.glob(str(expanded), recursive=True))  # noqa: PTH207
    # Excel keeps a `~$` file beside each one that is open.
    files = (file for file in matches if file.is_file() and not file.name.startswith("~$"))
    return sorted(files, key=natural_order)


def joined(tables: dict[str, pd.DataFrame], expect: Sequence[str]) -> pd.DataFrame:
    """Concatenate the columns that all tables have, under the first table's spelling."""
    marks = {file: shown_decimal(Table.of(table).columns) for file, table in tables.items()}
    if len(set(marks.values())) > 1:
        tables |= {file: _without_commas(tables[file]) for file in tables if marks[file] == ","}
    names = {file: set(map(plain_name, table.columns)) for file, table in tables.items()}
    everywhere, first = set.intersection(*names.values()), next(iter(tables.values()))
    for name in sorted(set.union(*names.values()) - everywhere - {""}):
        lacking = listing((file for file in names if name not in names[file]), 3)
        if name in map(plain_name, expect):
            raise InputError(f"There is no column {name!r} in {lacking}.")
        warn(
            "column_not_in_all_files",
            f"Column {name!r} is not in {lacking}, so it is left out.",
            column=name,
        )
    columns, parsed = {}, {file: Table.of(table) for file, table in tables.items()}
    for name in map(str, first.columns):
        if name and plain_name(name) in everywhere:
            parts = {file: table.column(name) for file, table in parsed.items()}
            columns[name] = pd.concat(_of_one_type(parts))
    return with_source(pd.DataFrame(columns), source_of(first), several_files=True)


def _of_one_type(parts: dict[str, Column]) -> dict[str, pd.Series]:
    kinds = {part.cells.dtype.kind for part in parts.values()}
    if len(kinds) == 1 or kinds <= set("iuf"):
        return {file: part.cells for file, part in parts.items()}
    # A whole number is spelt alike whether or not its column also has fractions.
    whole = r"^(-?\d+)\.0$"
    return {file: part.text.str.replace(whole, r"\1", regex=True) for file, part in parts.items()}


def _without_commas(table: pd.DataFrame) -> pd.DataFrame:
    """Read a file's decimal commas now, as the other files do not show that mark."""
    table = table.copy()
    for index, column in enumerate(Table.of(table).columns):
        if column.is_text and column.text.str.contains("[.,]").any():
            with suppress(InputError):  # it is not a column of numbers
                table.isetitem(index, read_numbers(column, ","))
    return table


@dataclass
class Reader:
    """Reads the files of one table, and adds up their size. ``read_table`` has the options."""

    expect: Sequence[str]
    encoding: str
    sheet: str | None
    raw: bool
    limits: Limits
    n_bytes: int = 0

    def read(self, path: Path) -> pd.DataFrame:
        """Read one file, and record its folder, where relative paths of images start."""
        with self.naming(path):
            return with_source(self.by_ending(path), folder=str(path.parent))

    @contextmanager
    def naming(self, path: Path) -> Iterator[None]:
        """Turn an error in reading into an ``InputError`` that names the file."""
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{str(path)!r} is not {self.encoding} text. Name its encoding, as in "
                "data.encoding=cp1252 or data.encoding=utf-16."
            ) from error
        except _UNREADABLE as error:
            raise InputError(f"Cannot read {str(path)!r}: {str(error).strip()}") from error

    def by_ending(self, path: Path) -> pd.DataFrame:
        """Read a file in the format that its ending indicates."""
        ending = path.suffix.lower()
        if is_parquet(path):
            return self._parquet(path)
        if path.is_dir():
            raise InputError("it is a folder. Use a glob such as DIR/*.csv, or data=folder.")
        if names_an_image(path):
            raise InputError("it is an image. Name a folder of them, or a table of their paths.")
        if ending in (".xls", ".ods", ".numbers"):
            raise InputError(f"{ending} files are not read. Save it as .xlsx or CSV.")
        if ending in stats_formats.READ:
            self._count(path.stat().st_size)
            return stats_formats.read(path)
        if ending in stats_formats.UNREAD:
            raise InputError(
                f"{stats_formats.UNREAD[ending]} files are not read. Save it as CSV or Parquet."
            )
        if ending in (".npz", *WORKBOOK):
            with zipfile.ZipFile(path) as archive:
                self._count(sum(member.file_size for member in archive.infolist()))
            if ending in WORKBOOK:
                return self._workbook(path)
            with np.load(path, allow_pickle=False) as arrays:
                return from_arrays(arrays, raw=self.raw)
        contents = bytearray()
        with self.opened(path) as (name, file):
            if package := (stats_formats.READ | stats_formats.UNREAD).get(Path(name).suffix):
                raise InputError(f"it holds a file of another format ({package}). Unpack it first.")
            while piece := file.read(2**24):
                self._count(len(piece))
                contents += piece
        text = contents.decode(self.encoding)
        if "\0" in text:
            raise UnicodeError
        if name.endswith(JSON):
            return _records(text)
        return next(header.delimited_chunks(io.StringIO(text, ""), self.expect), pd.DataFrame())

    @contextmanager
    def opened(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Open a text file, decompressed if need be, and yield its name and its byte stream."""
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise InputError(
                f"{self.encoding!r} is not a known text encoding. Set data.encoding to one such as "
                "utf-8, cp1252 or utf-16."
            ) from error
        method = fsspec.utils.infer_compression(path.name)
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            name = path.stem if method else path.name
            if method == "zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [member.filename for member in archive.infolist() if not member.is_dir()]
                members = [member for member in members if not Path(member).name.startswith(".")]
                if len(members) != 1:
                    raise InputError(f"it holds {len(members)} files. Unpack it, and use a glob.")
                name, file = members[0], archive.open(members[0])
            else:
                file = fsspec.compression.compr[method](file, mode="r")
            yield name.lower(), file

    def _count(self, n_bytes: int) -> None:
        self.n_bytes += n_bytes
        self.limits.check("file_gb", self.n_bytes / 1e9, "the data unpacks to at least {} GB")

    def _parquet(self, path: Path) -> pd.DataFrame:
        for fragment in pyarrow.parquet.ParquetDataset(path).fragments:
            metadata = fragment.metadata
            packed = sum(
                metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)
            )
            self._count(max(packed, 8 * metadata.num_rows * metadata.num_columns))
        # Otherwise one gap would turn a column of long whole numbers into rounded floats.
        table = pd.read_parquet(path, dtype_backend="numpy_nullable")
        table = table.reset_index(drop=not any(table.index.names))
        table.index += 1
        return table

    def _workbook(self, path: Path) -> pd.DataFrame:
        import openpyxl  # slow to import

        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
            try:
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            except KeyError as error:
                raise InputError("it is not a workbook.") from error
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record the wrong dimensions.
            rows = {}
            for number, row in enumerate(self._choose(book.worksheets).rows, 1):
                self._count(8 * len(row))
                if any(cell.value is not None for cell in row):
                    rows[number] = tuple(map(_shown, row))
        return header.typed(rows, self.expect)

    def _choose(self, sheets: list[Any]) -> Any:
        named = {sheet.title: sheet for sheet in sheets}
        if self.sheet is not None:
            if (wanted := str(self.sheet)) not in named:
                raise InputError(f"it has no sheet {wanted!r}. {suggestion(wanted, named)}")
            return named[wanted]

        def fit(sheet: Any) -> tuple[int, bool, bool]:
            top = sheet.iter_rows(max_row=header.HEADER_WITHIN, values_only=True)
            fits = (header.header_fit(row, self.expect)[:2] for row in top)
            return (*max(fits, default=(0, False)), sheet.sheet_state == "visible")

        fits = {name: fit(sheet) for name, sheet in named.items()}
        best = [name for name in fits if fits[name] == max(fits.values())]
        if len(best) > 1 and (fits[best[0]][0] or not self.expect):
            raise InputError(
                f"the sheets {listing(best)} fit equally well. Name one in data.sheet."
            )
        return named[best[0]]


def _shown(cell: Any) -> Any:
    """Keep the zeros that a format such as 000 puts before a whole number."""
    if type(cell.value) is int and len(zeros := cell.number_format) > 1 and not zeros.strip("0"):
        return str(cell.value).zfill(len(zeros))
    return cell.value


def _records(text: str) -> pd.DataFrame:
    """Read JSON objects, one a line or all in a list. Inner objects give columns such as a.b."""
    if text.lstrip().startswith("["):
        records = dict(enumerate(json.loads(text), 1))
    else:
        records = {}
        for number, line in enumerate(text.split("\n"), 1):
            try:
                records |= {number: json.loads(line)} if line.strip() else {}
            except json.JSONDecodeError as error:
                raise InputError(f"line {number} is not JSON: {error.msg}.") from error
    rows = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"row {number} is not an object with named fields.")
        rows[number] = _flat(record)
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {name: header.column([row.get(name) for row in rows.values()]) for name in names}
    return pd.DataFrame(columns).set_axis(list(rows)) if columns else pd.DataFrame()


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + key
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
