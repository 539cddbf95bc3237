"""Files that may be larger than memory, read in chunks of rows."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from torch_lifelong.data.io import header, stats_formats
from torch_lifelong.data.read import JSON, WORKBOOK, Reader, matching_files, read_table
from torch_lifelong.data.table import with_source
from torch_lifelong.errors import InputError
from torch_lifelong.utils.endings import is_parquet
from torch_lifelong.utils.limits import Limits

# The approximate number of cells in a chunk, and in one that is read only for its header.
CHUNK_CELLS, HEAD_CELLS = 2**22, 2**12
# Files of more bytes than this are streamed, unless the user chooses otherwise.
LARGE = 10**9
# Sizes are estimated from this compression ratio and this number of bytes in a cell.
COMPRESSION_RATIO, CELL_BYTES = 5, 8
# Otherwise one gap would turn a column of long whole numbers into rounded floats.
_NULLABLE = {
    pa.from_numpy_dtype(dtype.numpy_dtype): dtype
    for size in (8, 16, 32, 64)
    for dtype in map(pd.api.types.pandas_dtype, (f"Int{size}", f"UInt{size}"))
} | {pa.bool_(): pd.BooleanDtype()}


@dataclass(frozen=True)
class Files:
    """A file or a glob. ``read_table`` describes the fields, and gives the same rows at once.

    Parquet and delimited text are read in chunks, and other formats a file at a time.
    """

    path: str | Path
    expect: Sequence[str] = ()
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    raw: bool = False
    limits: Limits = field(default_factory=Limits)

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
        options: dict[str, Any] = {"sheet": self.sheet, "raw": self.raw, "limits": self.limits}
        return read_table(self.path, self.expect, self.encoding, **options)

    def chunks(self, *, heads_only: bool = False) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield each chunk with its file's name. The index numbers a file's rows.

        With ``heads_only``, only one small chunk is read from the start of each file.
        """
        is_empty = True
        for path in self.paths:
            with self.reader().naming(path):
                chunks = filter(len, self._chunks(path, HEAD_CELLS if heads_only else CHUNK_CELLS))
                for chunk in islice(chunks, 1 if heads_only else None):
                    is_empty = False
                    yield str(path), with_source(chunk, folder=str(path.parent))
        if is_empty:
            raise InputError(f"{str(self.path)!r} has no rows.")

    def reader(self) -> Reader:
        """Return a reader of whole files."""
        return Reader(self.expect, self.encoding, self.sheet, self.raw, self.limits)

    def _size(self, path: Path) -> int:
        if not is_parquet(path):
            is_compressed = fsspec.utils.infer_compression(path.name)
            return path.stat().st_size * (COMPRESSION_RATIO if is_compressed else 1)
        with self.reader().naming(path):
            metadata = [part.metadata for part in pyarrow.parquet.ParquetDataset(path).fragments]
        return sum(CELL_BYTES * part.num_rows * part.num_columns for part in metadata)

    def _chunks(self, path: Path, n_cells: int) -> Iterator[pd.DataFrame]:
        reader, others = self.reader(), (".npz", ".xls", ".ods", ".numbers")
        whole = (*JSON, *WORKBOOK, *others, *stats_formats.READ, *stats_formats.UNREAD)
        if is_parquet(path):
            for first, group, schema in row_groups(path):
                yield from parquet_chunks(first, group, schema, n_cells)
        elif path.is_dir() or {suffix.lower() for suffix in path.suffixes[-2:]} & set(whole):
            yield reader.by_ending(path)
        else:
            with reader.opened(path) as (_, file):
                text = io.TextIOWrapper(file, self.encoding, newline="")
                yield from header.delimited_chunks(text, self.expect, n_cells // 4)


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
        chunk = chunk.reset_index(drop=not any(chunk.index.names))
        chunk.index += first
        first += len(chunk)
        yield chunk
