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
    if len(expect) > 1 and all(expect[i] in Table.of(t) for i in (0, -1) for t in kept.values()):
        parts = {name: _by_task(Table.of(t), expect[0], expect[-1]) for name, t in kept.items()}
        for name in reversed(sheets):
            others = sorted((parts[key] for key in kept if key != name), key=lambda p: p["n"].sum())
            # The largest of the others may list the rows of the rest again.
            if any(_sums_up(parts[name], rest) for rest in (others, others[:-1]) if rest):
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


def _by_task(table: Table, task: str, target: str) -> pd.DataFrame:
    """Return the count, sum, least and greatest of each task's targets."""
    values = pd.to_numeric(table.column(target).text, errors="coerce").astype(float)
    groups = values.groupby(table.column(task).text.to_numpy(object))
    return groups.agg(n="count", total="sum", low="min", high="max")


def _sums_up(summary: pd.DataFrame, parts: list[pd.DataFrame]) -> bool:
    """Tell whether a sheet has each task's sum or mean in some others. All are ``_by_task``."""
    how = {"n": "sum", "total": "sum", "low": "min", "high": "max"}
    rest = pd.concat(parts).groupby(level=0).agg(how)
    summary = summary.loc[[name for name in summary.index if name and not total_in(name)]]
    stated, rest = summary["total"], rest.reindex(summary.index)
    if stated.nunique() < 2 or not (rest["n"] > summary["n"]).any():
        return False
    # Small whole numbers, such as counts, are often a sum or a mean of others by chance.
    is_small = (stated % 1 == 0).all() and stated.abs().sum() < 20
    is_mean = np.allclose(stated, rest["total"] / rest["n"], 1e-6, 0.005)
    is_mean = is_mean and (rest["high"] - rest["low"] > 0.2).all()
    return bool(not is_small and (is_mean or np.allclose(stated, rest["total"], 1e-6, 0.005)))
