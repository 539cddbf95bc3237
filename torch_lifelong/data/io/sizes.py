"""The decompressed size of a file, as far as it can be told without reading the file."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from torch_lifelong.data.io import compression, stats_formats
from torch_lifelong.data.io.workbook import WORKBOOK
from torch_lifelong.utils.endings import is_parquet

CELL_BYTES = 8
# So many bytes of a table's compressed files are unpacked, to estimate the size of the rest.
SAMPLED_BYTES = 2**22
SAMPLED_ROWS = 1024  # from each of several row groups of Parquet


def unpacked_size(path: Path, n_files: int = 1) -> int:
    """Return the bytes that one of a table's ``n_files`` files holds."""
    ending = path.suffix.lower()
    if is_parquet(path):
        return sum(map(_parquet_size, pyarrow.parquet.ParquetDataset(path).files))
    if ending in compression.STREAMS:
        return compression.estimated_size(path, max(SAMPLED_BYTES // n_files, 2**16))
    if ending in (".zip", ".npz", *WORKBOOK):
        with zipfile.ZipFile(path) as archive:  # It never gives more than a member's stated size.
            return sum(_member_size(archive, member) for member in archive.infolist())
    if ending in stats_formats.READ:
        return max(path.stat().st_size, CELL_BYTES * stats_formats.count_cells(path))
    return path.stat().st_size


def _member_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """NumPy allocates what an array's header states, before it reads the array."""
    if not member.filename.endswith(".npy"):
        return member.file_size
    with archive.open(member) as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    return max(member.file_size, math.prod(shape) * dtype.itemsize)


def _parquet_size(path: str) -> int:
    """Parquet stores a repeated text or list once, so the size of those is taken from a sample."""
    # The columns' own metadata is not asked for, as Arrow aborts the process if that is damaged.
    metadata = pyarrow.parquet.read_metadata(path)
    schema, groups = metadata.schema.to_arrow_schema(), range(metadata.num_row_groups)
    texts = [field.name for field in schema if _is_text(field.type)]
    varying = texts + [field.name for field in schema if pa.types.is_nested(field.type)]
    n_bytes, n_rows = 0, 0
    with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=texts) as file:
        for index in groups[:: len(groups) // 8 + 1] if varying else ():
            if batch := next(file.iter_batches(SAMPLED_ROWS, [index], varying), None):
                n_bytes += sum(map(_decoded_size, batch.columns))
                n_rows += len(batch)
    row_bytes = max(CELL_BYTES * len(schema), n_bytes / max(n_rows, 1))
    stored = sum(metadata.row_group(index).total_byte_size for index in groups)
    return int(max(stored, row_bytes * metadata.num_rows))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _decoded_size(cells: Any) -> int:
    if not (pa.types.is_dictionary(cells.type) and _is_text(cells.type.value_type)):
        return cells.nbytes
    return pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
