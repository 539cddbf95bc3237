"""Telling which rows of a table that was read from several files repeat an earlier file."""

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.hashing import name_hashes, row_hashes
from torch_lifelong.data.dedup.overlap import Comparison, Hashes, Overlap
from torch_lifelong.data.dedup.surprisal import surprisal
from torch_lifelong.data.groups import Groups
from torch_lifelong.data.parse.cells import Column
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.data.table import Table

# A file is compared with the latest rows of the files that share a row with it: this many times
# its own number of rows, or LEAST_COMPARED if that is more.
COMPARED_MULTIPLE, LEAST_COMPARED = 20, 50_000


def overlap_of_files(table: Table, target: str, time: str | None) -> Overlap:
    """Compare each file with those before it, as if they had been learned one after another."""
    overlap = Overlap.none(len(table))
    if table.rows.index.nlevels != 2 or not table.source.several_files:
        return overlap
    files = Groups.of(pd.Series(table.rows.index.get_level_values(0)))
    tasks = name_hashes(table.groups.names)[table.groups.codes]
    target, time = table.column(target).name, time and table.column(time).name
    # A row is the same with and without a column that only some of the files have.
    shared = [c for c in table.columns if np.bincount(files.codes, c.cells.notna()).all()]
    cells = {column.name: _hashes(column) for column in shared}
    targets = cells.pop(target)
    designs = row_hashes([tasks, *cells.values()])
    hashes = Hashes(files.codes.astype(np.uint64), tasks, designs, row_hashes([designs, targets]))
    codes, distinct = pd.factorize(hashes.ids)
    if len(distinct) == len(table):
        return overlap

    dates = (c.name for c in shared if not c.looks_numeric and looks_like_dates(c))
    date = time if time in cells else next((name for name in dates if name in cells), None)
    # Exports run forward in time, so the order in which times first appear stands in for theirs.
    times = None if date is None else pd.factorize(cells[date])[0].astype(float)
    y = _numbers_or_text(table.column(target))
    features = [_numbers_or_text(c) for c in shared if c.name not in (target, date)]
    first_file = np.full(len(distinct), len(files.names))
    np.minimum.at(first_file, codes, files.codes)
    for number, rows in enumerate(files.rows().values()):
        if (first_file[codes[rows]] == number).all():
            continue
        is_here = np.zeros(len(distinct), bool)
        is_here[codes[rows]] = True
        is_kept = (files.codes < number) & ~overlap.repeats
        is_sharing = np.bincount(files.codes[is_kept & is_here[codes]], minlength=len(files.names))
        known = np.flatnonzero(is_kept & (is_sharing > 0)[files.codes])
        known = known[-max(COMPARED_MULTIPLE * len(rows), LEAST_COMPARED) :]
        columns = [column[rows] for column in features]
        nats = surprisal(tasks[rows], columns, y[rows], times if times is None else times[rows])
        comparison = Comparison(hashes.select(rows), hashes.select(known), nats, time is not None)
        for marks, in_file in zip(overlap, comparison.overlap(), strict=True):
            marks[rows] = in_file
    return overlap


def _hashes(column: Column) -> np.ndarray:
    return pd.util.hash_pandas_object(column.cells, index=False).to_numpy()


def _numbers_or_text(column: Column) -> np.ndarray:
    numbers = pd.to_numeric(column.text.replace("", "nan").str.replace(",", "."), errors="coerce")
    is_read = numbers.notna() | (column.text == "")
    return (
        numbers.to_numpy(float, na_value=np.inf) if is_read.all() else column.text.to_numpy(object)
    )
