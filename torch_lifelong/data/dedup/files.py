"""Telling which rows of a table that was read from several files repeat an earlier file."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.events import as_events, event_hashes, repeated_events
from torch_lifelong.data.dedup.hashing import matched, name_hashes, row_hashes
from torch_lifelong.data.dedup.identity import time_columns
from torch_lifelong.data.dedup.overlap import Comparison, Hashes, Overlap
from torch_lifelong.data.dedup.surprisal import surprisal
from torch_lifelong.data.groups import Groups
from torch_lifelong.data.parse.cells import Column
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.data.table import Table

# A file is compared with the latest rows of the files that share a row with it: this many times
# its own number of rows, or LEAST_COMPARED if that is more.
COMPARED_MULTIPLE, LEAST_COMPARED = 20, 50_000
# Times and targets say too little to be worth comparing if under this share of them are distinct.
FEW_EVENTS = 0.02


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
    others = [column for column in shared if column.name != target]
    dates = [c.name for c in others if not c.looks_numeric and looks_like_dates(c)]
    dates.sort(key=lambda name: len(pd.unique(cells[name])) <= len(files.names))
    when = time_columns(time if time in cells else None, dates, cells)
    packed = event_hashes([cells[name] for name in when], list(cells.values()), targets)
    events = as_events(hashes, packed)
    if (n_events := len(pd.unique(events.ids))) == len(table):
        return overlap

    date = next((name for name in when if name in (time, *dates)), None)
    # Exports run forward in time, so the order in which times first appear stands in for theirs.
    times = None if date is None else pd.factorize(cells[date])[0].astype(float)
    y, features = _numbers_or_text(table.column(target)), None
    for rows, known in _sharing(files, hashes.ids, overlap.repeats):
        features = features or [_numbers_or_text(c) for c in others if c.name != date]
        columns = [column[rows] for column in features]
        nats = surprisal(tasks[rows], columns, y[rows], times if times is None else times[rows])
        comparison = Comparison(hashes.select(rows), hashes.select(known), nats, time is not None)
        for marks, in_file in zip(overlap, comparison.overlap(), strict=True):
            marks[rows] = in_file
    if n_events < FEW_EVENTS * len(table):
        return overlap
    groups = events.designs if times is None else tasks
    for rows, known in _sharing(files, events.ids, overlap.repeats):
        is_left = ~matched(hashes.ids[known], hashes.ids[rows[overlap.repeats[rows]]])
        rows = rows[~overlap.repeats[rows]]
        surprise = partial(
            surprisal, groups[rows], [], y[rows], times if times is None else times[rows]
        )
        known = known[is_left]
        parts = (hashes.select(rows), hashes.select(known)), (packed[rows], packed[known])
        overlap.altered[rows] = repeated_events(*parts, surprise, time is not None)
        if overlap.altered[rows].any():
            break
    return overlap


def _sharing(
    files: Groups, ids: np.ndarray, repeats: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of each file that shares an id with earlier ones, and the rows of those."""
    codes, distinct = pd.factorize(ids)
    first_file = np.full(len(distinct), len(files.names))
    np.minimum.at(first_file, codes, files.codes)
    for number, rows in enumerate(files.rows().values()):
        if (first_file[codes[rows]] == number).all():
            continue
        is_here = np.zeros(len(distinct), bool)
        is_here[codes[rows]] = True
        is_kept = (files.codes < number) & ~repeats
        is_sharing = np.bincount(files.codes[is_kept & is_here[codes]], minlength=len(files.names))
        known = np.flatnonzero(is_kept & (is_sharing > 0)[files.codes])
        yield rows, known[-max(COMPARED_MULTIPLE * len(rows), LEAST_COMPARED) :]


def _hashes(column: Column) -> np.ndarray:
    return pd.util.hash_pandas_object(column.cells, index=False).to_numpy()


def _numbers_or_text(column: Column) -> np.ndarray:
    numbers = pd.to_numeric(column.text.replace("", "nan").str.replace(",", "."), errors="coerce")
    is_read = numbers.notna() | (column.text == "")
    return (
        numbers.to_numpy(float, na_value=np.inf) if is_read.all() else column.text.to_numpy(object)
    )
