"""Read a path or a glob as one table. Each file's ending decides its format."""

import csv
import glob
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from torch_lifelong.core.inputs import names_an_image
from torch_lifelong.data.io import compression, header, records, stats_formats, workbook
from torch_lifelong.data.io.frames import without_bytes
from torch_lifelong.data.io.join import joined
from torch_lifelong.data.io.melt import Melt
from torch_lifelong.data.io.records import JSON
from torch_lifelong.data.io.sizes import CELL_BYTES, unpacked_size
from torch_lifelong.data.io.summaries import without_copies
from torch_lifelong.data.io.workbook import WORKBOOK
from torch_lifelong.data.parse.cells import natural_order, plain_name
from torch_lifelong.data.sources import from_arrays
from torch_lifelong.data.table import with_source
from torch_lifelong.errors import InputError, require
from torch_lifelong.notices import warn
from torch_lifelong.utils.endings import PARQUET, is_parquet
from torch_lifelong.utils.limits import Limits

_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    EOFError,
    OverflowError,
    RuntimeError,  # an encrypted archive, an unknown method of compression, or too deep a nesting
    SyntaxError,
    TokenError,
    csv.Error,
    lzma.LZMAError,
    pa.ArrowException,
    zipfile.BadZipFile,
    zlib.error,
)
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
# The endings of every format that is known not to be text.
BINARY = (
    *PARQUET,
    *WORKBOOK,
    ".npz",
    *_OTHER_SPREADSHEETS,
    *stats_formats.READ,
    *stats_formats.UNREAD,
    *compression.UNREAD,
)


def read_table(
    path: str | Path,
    expect: Sequence[str] = (),
    encoding: str = "utf-8-sig",
    *,
    sheet: str | Sequence[str] | None = None,
    melt: str | Mapping[str, Any] | None = None,
    quotes: bool | None = None,
    raw: bool = False,
    limits: Limits | None = None,
) -> pd.DataFrame:
    """Read delimited text, JSON Lines, xlsx, Parquet, ``.npz``, or a file of Stata, SPSS or SAS.

    Text cells stay text. The index numbers the rows as a spreadsheet would, after the name of the
    file or sheet if there are several.

    Args:
        path: A file, or a glob. An ending that names no other format means delimited text.
        expect: Column names, with the task first and the target last. They help to tell the header
            from any title above it, and the sheets of data from others.
        encoding: The encoding of text files.
        sheet: A workbook's sheet, or several to join; by default, all with the expected columns.
        melt: For a table with a column for each period, the name of a new column that takes those
            headings. Their cells go to a column with the last name in ``expect``, or else
            ``value``. In full, ``{"name": "month", "value": "sold", "columns": ["Jan", "Feb"]}``.
        quotes: ``False`` reads the quotes of delimited text as ordinary characters. ``True``
            accepts a quoted text even if its lines look like rows.
        raw: Whether images and texts in ``.npz`` stay whole, in the one column ``x``.
        limits: They bound the decompressed size.
    """
    melting = Melt.of(melt, expect[-1] if len(expect) > 0 else None)
    return Reader(expect, encoding, sheet, melting, quotes, raw, limits or Limits()).table(path)


def matching_files(path: str | Path) -> list[Path]:
    """Return the file with exactly this name, or else the glob's matches in order of name."""
    expanded = Path(str(path)).expanduser()
    if expanded.exists():
        return [expanded]
    matches = map(Path, glob.glob(str(expanded), recursive=True))  # noqa: PTH207
    # Excel keeps a `~$` file beside each one that is open.
    files = (file for file in matches if file.is_file() and not file.name.startswith("~$"))
    return sorted(files, key=natural_order)


@dataclass
class Reader:
    """Reads the files of one table, and adds up their size. ``read_table`` has the options."""

    expect: Sequence[str]
    encoding: str
    sheet: workbook.Sheets
    melt: Melt | None
    quotes: bool | None
    raw: bool
    limits: Limits
    _sizes: dict[Path, int] = field(default_factory=dict)
    _n_bytes: int = 0

    def __post_init__(self) -> None:
        require(isinstance(self.quotes, bool | None), "quotes", self.quotes, "true, false or null")

    def table(self, path: str | Path) -> pd.DataFrame:
        """Read a file, or join the files of a glob."""
        if not (files := matching_files(path)):
            raise InputError(f"There is no file {str(path)!r}.")
        for file in files:
            with self.naming(file):
                self._measure(file, len(files))
        tables = {str(file): table for file in files if not (table := self.read(file)).empty}
        if not tables:
            raise InputError(f"{str(path)!r} has no rows.")
        if len(files) == 1:
            return tables[str(files[0])]
        if len({frozenset(map(plain_name, table.columns)) for table in tables.values()}) > 1:
            # Once they are joined, a new column would make a row differ from its older copy.
            kept = without_copies(tables, self.expect)
            for name in (name for name in tables if name not in kept):
                warn("copied_file", f"Other files hold the rows of {name!r}, so it is left out.")
            tables = kept
        return joined(tables, self.expect)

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
                f"{str(path)!r} is not {self.encoding} text, or has NUL characters. Name its "
                "encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
            ) from error
        except _UNREADABLE as error:
            raise InputError(f"Cannot read {str(path)!r}: {str(error).strip()}") from error

    def by_ending(self, path: Path) -> pd.DataFrame:
        """Read a file in the format that its ending indicates."""
        self._measure(path)
        ending = path.suffix.lower()
        if is_parquet(path):
            return self.reshaped(_parquet(path))
        if ending in WORKBOOK:
            return workbook.read(path, self.expect, self.sheet, self.reshaped, self._count_cells)
        if ending in stats_formats.READ:
            return self.reshaped(stats_formats.read(path))
        if ending == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return from_arrays(arrays, raw=self.raw)
        ending, text = self._text(path)
        if ending in JSON:
            return self.reshaped(records.read(text, self._count_cells))
        chunks = header.delimited_chunks(io.StringIO(text, ""), self.expect, quotes=self.quotes)
        return self.reshaped(next(chunks, pd.DataFrame()))

    def reshaped(self, table: pd.DataFrame) -> pd.DataFrame:
        """Melt a table, if that was asked for."""
        return self.melt(table) if self.melt else table

    @contextmanager
    def opened(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Open a text file, decompressed if need be, and yield its ending and its byte stream."""
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise InputError(
                f"{self.encoding!r} is not a known text encoding. Set data.encoding to one such as "
                "utf-8, cp1252 or utf-16."
            ) from error
        with compression.reading(path) as (ending, file):
            if ending in BINARY:
                raise InputError(f"it holds a file of another format ({ending}). Unpack it first.")
            yield ending, file

    def _text(self, path: Path, *, is_measured: bool = False) -> tuple[str, str]:
        """Return a text file's ending and contents."""
        expected, contents, n_read = self._sizes[path], bytearray(), 0
        # A stream that is near the limit, or far outgrows its estimate, is first only measured.
        is_near = path.suffix.lower() in compression.STREAMS and not is_measured
        is_near = is_near and self._n_bytes > 1e9 * self.limits.file_gb / 2
        most_kept = 0 if is_near else 2 * expected + 64 * compression.BLOCK
        with self.opened(path) as (ending, file):
            while block := file.read(compression.BLOCK):
                n_read += len(block)
                self._count(min(len(block), max(n_read - expected, 0)))
                if n_read <= most_kept or not path.is_file():  # A pipe cannot be read twice.
                    contents += block
        if len(contents) < n_read:
            self._sizes[path] = n_read
            return self._text(path, is_measured=True)
        text = contents.decode(self.encoding)
        if "\0" in text:
            raise UnicodeError
        return ending, text

    def _measure(self, path: Path, n_files: int = 1) -> None:
        """Refuse a file that is not read, or that takes the table past its limit."""
        if path not in self._sizes:
            _require_table(path)
            self._sizes[path] = unpacked_size(path, n_files)
            self._count(self._sizes[path])

    def _count(self, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        self.limits.check("file_gb", self._n_bytes / 1e9, "the data unpacks to about {} GB or more")

    def _count_cells(self, n_cells: int) -> None:
        self._count(CELL_BYTES * n_cells)


def _require_table(path: Path) -> None:
    ending = path.suffix.lower()
    if path.is_dir() and not is_parquet(path):
        raise InputError("it is a folder. Use a glob such as DIR/*.csv, or data=folder.")
    if ending in _OTHER_SPREADSHEETS:
        raise InputError(f"{ending} files are not read. Save it as .xlsx or CSV.")
    if ending in compression.UNREAD:
        raise InputError(f"{ending} files are not read. Unpack it first.")
    if package := stats_formats.UNREAD.get(ending):
        raise InputError(f"{package} files are not read. Save it as CSV or Parquet.")
    # Asking about an ending loads all of Pillow's formats, so the usual ones are spared that.
    if ending not in (".csv", ".tsv", ".parquet") and names_an_image(path):
        raise InputError("it is an image. Name a folder of them, or a table of their paths.")


def _parquet(path: Path) -> pd.DataFrame:
    # Otherwise one gap would turn a column of long whole numbers into rounded floats.
    table = without_bytes(pd.read_parquet(path, dtype_backend="numpy_nullable"))
    table = table.reset_index(drop=not any(table.index.names))
    table.index += 1
    return table
