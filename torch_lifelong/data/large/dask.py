"""Files as a Dask DataFrame, whose workers read them as ``read_table`` would."""

from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd

from torch_lifelong.data.io.join import joined, with_flat_index
from torch_lifelong.data.large.chunks import Files, parquet_chunks, row_groups
from torch_lifelong.data.table import with_source
from torch_lifelong.utils.endings import is_parquet

# The column that names each row's file, if there are several files.
FILE = "\0file"


def partitioned(files: Files) -> dd.DataFrame:
    """Make a partition of each run of Parquet's row groups, and of each file of another format."""
    heads = {name: chunk[:1] for name, chunk in files.chunks(heads_only=True)}
    parts: list[tuple[str, Path, Any]] = []
    for name in heads:
        path = Path(name).resolve()
        groups = row_groups(path) if is_parquet(path) else [None]
        parts += [(name, path, group) for group in groups]
    first_name, first_row = next(iter(heads.items()))
    meta = pd.DataFrame(_named(files, first_row, first_name)[:0])
    read = partial(_read_partition, files)
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(read, parts, meta=meta, enforce_metadata=False)


def by_file(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn rows of those partitions into a table such as ``read_table`` gives."""
    if FILE not in frame or frame.empty:
        return frame.drop(columns=FILE, errors="ignore")
    files = frame.groupby(FILE, sort=False)
    return joined({name: rows.drop(columns=FILE).infer_objects() for name, rows in files}, ())


def _read_partition(files: Files, part: tuple[str, Path, Any]) -> pd.DataFrame:
    name, path, group = part
    reader = files.reader()
    with reader.naming(path):
        if group:
            frame = reader.reshaped(pd.concat(parquet_chunks(*group)))
        else:
            frame = reader.by_ending(path)
        return with_source(_named(files, files.aligned(frame), name), folder=str(path.parent))


def _named(files: Files, frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Add the file's name, if there are several files."""
    frame = with_flat_index(frame)
    return frame.assign(**{FILE: name}) if len(files.paths) > 1 else frame
