"""Sheets that only repeat, or sum up, the rows of a workbook's other sheets."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from torch_lifelong.data.headings import total_in
from torch_lifelong.data.io.join import joined
from torch_lifelong.data.parse.cells import plain_name
from torch_lifelong.data.table import Table
from torch_lifelong.notices import warn

Tables: TypeAlias = dict[str, pd.DataFrame]
# Rows are taken not to recur by chance if their target has MIN_VALUES distinct values, and the
# share DISTINCT of the rows among which they are found are distinct.
MIN_VALUES, DISTINCT = 5, 0.9


def without_summaries(sheets: Tables, expect: Sequence[str]) -> Tables:
    """Leave out each sheet whose rows, or sums of rows, are all in the others."""
    kept = dict(sheets)
    if expect and len(kept) > 1:
        for name in sorted(kept, key=lambda name: len(kept[name]))[:3]:
            if len(kept) > 1 and _sums_up(name, kept, expect):
                del kept[name]
    kept = without_copies(kept, expect) if len(kept) > 1 else kept
    for name in sheets:
        if name not in kept:
            message = f"The other sheets hold what is in sheet {name!r}, so it is left out."
            warn("summary_sheet", message)
    return kept


def without_copies(tables: Tables, expect: Sequence[str]) -> Tables:
    """Leave out each table whose rows are all in the others, if chance cannot explain that."""
    whole = Table.of(joined(tables, expect))
    names = [set(map(plain_name, table.columns)) for table in tables.values()]
    common = set.intersection(*names)
    shared = [column for column in whole.columns if plain_name(column.name) in common]
    if not shared:
        return tables
    target = whole.column(expect[-1]) if expect and expect[-1] in whole else shared[-1]
    text = pd.DataFrame({column.name: column.text for column in shared})
    ends = np.cumsum([len(table) for table in tables.values()])[:-1]
    hashes = np.split(pd.util.hash_pandas_object(text, index=False).to_numpy(), ends)
    rows = {name: Counter(part.tolist()) for name, part in zip(tables, hashes, strict=True)}
    targets = dict(zip(tables, np.split(target.text.to_numpy(object), ends), strict=True))
    columns = dict(zip(tables, names, strict=True))

    def others(name: str, *, as_wide: bool) -> Counter[int]:
        pool: Counter[int] = Counter()
        for other in rows.keys() - {name}:
            if not as_wide or columns[other] >= columns[name]:
                pool.update(rows[other])
        return pool

    largest = max(rows, key=lambda name: (rows[name].total(), len(columns[name])))
    if len(rows) > 2 and rows[largest] == others(largest, as_wide=False):
        if all(columns[largest] > columns[name] for name in rows.keys() - {largest}):
            return {largest: tables[largest]}
        del rows[largest]
    # Of two equal tables, the later one is left out.
    last_first = reversed(rows)
    for name in sorted(last_first, key=lambda name: rows[name].total()):
        pools = [others(name, as_wide=True)]
        if largest != name and largest in rows and columns[largest] >= columns[name]:
            pools.append(rows[largest])
        if len(set(targets[name])) >= min(MIN_VALUES, max(len(targets[name]), 3)) and any(
            len(pool) >= DISTINCT * pool.total() and rows[name] <= pool for pool in pools
        ):
            del rows[name]
    return {name: tables[name] for name in rows}


def _sums_up(name: str, sheets: Tables, expect: Sequence[str]) -> bool:
    """Tell whether a sheet has each task's sum or mean of the target in the other sheets."""
    summary = Table.of(sheets[name])
    rest = Table.of(joined({key: sheets[key] for key in sheets if key != name}, expect))
    if len(expect) < 2 or not all(expect[i] in table for i in (0, -1) for table in (summary, rest)):
        return False
    (stated, tasks), (values, groups) = (
        (pd.to_numeric(t.column(expect[-1]).text, errors="coerce"), t.column(expect[0]).text)
        for t in (summary, rest)
    )
    by_task = values.astype(float).groupby(groups.to_numpy(object))
    is_task = np.array([task in by_task.groups or not total_in(task) for task in tasks], bool)
    stated = stated.astype(float)[is_task].groupby(tasks.to_numpy(object)[is_task]).sum()
    if stated.nunique() < 2 or by_task.size().max() < 2:
        return False
    sums, means = (part.reindex(stated.index) for part in (by_task.sum(), by_task.mean()))
    is_mean = np.allclose(stated, means, 1e-6, 0.005) and by_task.std().min() > 0.1
    return bool(np.allclose(stated, sums, 1e-6, 0.005) or (is_mean and is_task.sum() == len(means)))
