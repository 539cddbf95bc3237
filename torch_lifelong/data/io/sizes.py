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
    metadata, total = pyarrow.parquet.read_metadata(path), 0
    texts = [field.name for field in metadata.schema.to_arrow_schema() if _is_text(field.type)]
    with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=texts) as file:
        lengths: dict[str, float] = {}
        # A text that is stored once, in a dictionary, is copied into each row that has it.
        for index in range(0, metadata.num_row_groups, metadata.num_row_groups // 8 + 1):
            for name in texts:
                batch = next(file.iter_batches(2**14, [index], [name]), None)
                length = _mean_length(batch[0]) if batch else 0
                lengths[name] = lengths.get(name, 0) + length * metadata.row_group(index).num_rows
            total += metadata.row_group(index).num_rows
    size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for part in map(group.column, range(group.num_columns)):
            copied = lengths.get(part.path_in_schema, 0) / max(total, 1)
            size += max(part.total_uncompressed_size, part.num_values * max(copied, CELL_BYTES))
    return int(size)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _mean_length(cells: Any) -> float:
    if not pa.types.is_dictionary(cells.type):
        return 0
    lengths = pc.binary_length(cells.dictionary).take(cells.indices)
    return (pc.sum(lengths).as_py() or 0) / len(cells)
