"""Files that may be larger than memory, read in chunks of rows."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from torch_lifelong.data.io import compression, header
from torch_lifelong.data.io.frames import NULLABLE, without_bytes
from torch_lifelong.data.io.join import all_names, with_all_columns
from torch_lifelong.data.io.melt import Melt
from torch_lifelong.data.io.records import JSON
from torch_lifelong.data.io.sizes import CELL_BYTES
from torch_lifelong.data.io.workbook import Sheets
from torch_lifelong.data.read import BINARY, Reader, matching_files
from torch_lifelong.data.table import with_source
from torch_lifelong.errors import InputError
from torch_lifelong.notices import collecting_notices
from torch_lifelong.utils.endings import is_parquet
from torch_lifelong.utils.limits import Limits

# The approximate number of cells in a chunk, and in one that is read only for its header.
CHUNK_CELLS, HEAD_CELLS = 2**22, 2**12
# Files of more bytes than this are streamed, unless the user chooses otherwise.
LARGE = 10**9
# The sizes of compressed files are estimated from this ratio.
COMPRESSION_RATIO = 5
# Otherwise one gap would turn a column of long whole numbers into rounded floats.
_NULLABLE = NULLABLE | {pa.bool_(): pd.BooleanDtype()}


@dataclass(frozen=True)
class Files:
    """A file or a glob. ``read_table`` describes the fields, and gives the same rows at once.

    Parquet and delimited text are read in chunks, and other formats a file at a time.
    """

    path: str | Path
    expect: Sequence[str] = ()
    encoding: str = "utf-8-sig"
    sheet: Sheets = None
    raw: bool = False
    limits: Limits = field(default_factory=Limits)
    melt: Melt | None = None
    quotes: bool | None = None

    @cached_property
    def paths(self) -> list[Path]:
        """The matching files, in order of name."""
        if not (paths := matching_files(self.path)):
            raise InputError(f"There is no file {str(self.path)!r}.")
        return paths

    @cached_property
    def n_bytes(self) -> int:
        """The files' approximate size when decompressed."""
        return sum(map(self._size, self.paths))

    @property
    def is_small(self) -> bool:
        """Whether the files fill at most two chunks."""
        return self.n_bytes <= 2 * CELL_BYTES * CHUNK_CELLS

    def read(self) -> pd.DataFrame:
        """Read all rows at once."""
        return self.reader().table(self.path)

    def chunks(self, *, heads_only: bool = False) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield each chunk with its file's name. The index numbers a file's rows.

        Each chunk has the columns of all the files. With ``heads_only``, only one small chunk is
        read from the start of each file.
        """
        for name, chunk in self._named_chunks(heads_only=heads_only):
            yield name, self.aligned(chunk)

    def aligned(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Give a chunk the columns of all the files."""
        return with_all_columns(chunk, self._names) if len(self.paths) > 1 else chunk

    def reader(self) -> Reader:
        """Return a reader of whole files."""
        options = self.sheet, self.melt, self.quotes, self.raw, self.limits
        return Reader(self.expect, self.encoding, *options)

    @cached_property
    def _names(self) -> list[str]:
        with collecting_notices():  # Reading the rows gives these notices again.
            heads = {name: chunk[:0].copy() for name, chunk in self._named_chunks(heads_only=True)}
        return all_names(heads, self.expect)

    def _named_chunks(self, *, heads_only: bool) -> Iterator[tuple[str, pd.DataFrame]]:
        is_empty = True
        for path in self.paths:
            with self.reader().naming(path):
                chunks = filter(len, self._chunks(path, HEAD_CELLS if heads_only else CHUNK_CELLS))
                for chunk in islice(chunks, 1 if heads_only else None):
                    is_empty = False
                    yield str(path), with_source(chunk, folder=str(path.parent))
        if is_empty:
            raise InputError(f"{str(self.path)!r} has no rows.")

    def _size(self, path: Path) -> int:
        if not is_parquet(path):
            is_compressed = path.suffix.lower() in compression.ENDINGS
            return path.stat().st_size * (COMPRESSION_RATIO if is_compressed else 1)
        with self.reader().naming(path):
            metadata = [part.metadata for part in pyarrow.parquet.ParquetDataset(path).fragments]
        return sum(CELL_BYTES * part.num_rows * part.num_columns for part in metadata)

    def _chunks(self, path: Path, n_cells: int) -> Iterator[pd.DataFrame]:
        reader = self.reader()
        if is_parquet(path):
            for first, group, schema in row_groups(path):
                yield from map(reader.reshaped, parquet_chunks(first, group, schema, n_cells))
            return
        if not path.is_dir() and path.suffix.lower() not in BINARY:
            with reader.opened(path) as (ending, file):
                if ending not in JSON:
                    text = io.TextIOWrapper(file, self.encoding, newline="")
                    chunks = header.delimited_chunks(text, self.expect, n_cells // 4, self.quotes)
                    yield from map(reader.reshaped, chunks)
                    return
        yield reader.by_ending(path)


def row_groups(path: Path) -> Iterator[tuple[int, Any, pa.Schema]]:
    """Cut Parquet into runs of row groups, each with its first row's number and the schema."""
    dataset, first = pyarrow.parquet.ParquetDataset(path), 1
    for fragment in dataset.fragments:
        indices: list[int] = []
        n_rows = 0
        for group in fragment.row_groups:
            indices, n_rows = [*indices, group.id], n_rows + group.num_rows
            is_last = group.id == fragment.num_row_groups - 1
            if is_last or n_rows * len(dataset.schema) >= CHUNK_CELLS:
                yield first, fragment.subset(row_group_ids=indices), dataset.schema
                indices, first, n_rows = [], first + n_rows, 0


def parquet_chunks(
    first: int, fragment: Any, schema: pa.Schema, n_cells: int = CHUNK_CELLS
) -> Iterator[pd.DataFrame]:
    """Read a run that ``row_groups`` gave, in chunks of about ``n_cells`` cells."""
    size = max(n_cells // len(schema), 1)
    options = {"batch_size": size, "batch_readahead": 0, "use_threads": False}
    batches = iter(fragment.to_batches(schema, **options))
    for batch in batches:
        gathered = [batch]
        while sum(map(len, gathered)) < size // 2 and (batch := next(batches, None)) is not None:
            gathered.append(batch)
        chunk = pa.Table.from_batches(gathered, schema).to_pandas(types_mapper=_NULLABLE.get)
        chunk = without_bytes(chunk.reset_index(drop=not any(chunk.index.names)))
        chunk.index += first
        first += len(chunk)
        yield chunk
