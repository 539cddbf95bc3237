"""Finding the rows of a table that repeat an earlier table, or another file of the same table.

Without a key, equal rows may be genuine new observations. So rows count as repeats only when the
evidence, their surprisal less the log of the number of ways to choose them, rules out chance.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import betaln

from torch_lifelong.data.dedup.hashing import counts_in, matched, occurrences, row_hashes
from torch_lifelong.data.dedup.surprisal import surprisal
from torch_lifelong.data.groups import Groups
from torch_lifelong.data.parse.cells import Column
from torch_lifelong.data.table import Table

CERTAIN_NATS = 12.0  # With more evidence than this, repeated rows are left out.
LIKELY_NATS = 4.0  # With more evidence than this, but less than certainty, repeats get a warning.
MIN_ROWS = 5  # Fewer repeated rows than this are never left out.
# One task's rows in one table: the table's number, the row count, and the sum of the row hashes.
Stretch: TypeAlias = tuple[int, int, int]


class Stretches(NamedTuple):
    """A task's earlier stretches of one size, and where they recur among its new rows."""

    task: np.uint64
    size: int
    tables: np.ndarray
    is_here: np.ndarray  # whether each stretch recurs
    starts: np.ndarray  # where those that recur begin among the new rows
    values: np.ndarray  # the hashes of the new rows

    def rows(self) -> np.ndarray:
        """Return ``(n, 4)``: each row's table, task, id (0 unless it recurs) and ``is_here``."""
        ids = np.zeros((len(self.tables), self.size), np.uint64)
        ids[self.is_here] = self.values[self.starts[:, None] + np.arange(self.size)] ^ self.task
        columns = self.tables[:, None], self.task, ids, self.is_here[:, None].astype(np.uint64)
        return np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, 4)


def find_stretches(
    earlier: Sequence[Stretch], values: np.ndarray, task: np.uint64
) -> Iterator[Stretches]:
    """Find runs of a task's new rows whose hashes, ``values``, sum to an earlier stretch's sum."""
    entries = np.array(earlier, np.uint64)
    sums = np.concatenate([np.zeros(1, np.uint64), values.cumsum()])  # modulo 2**64
    for size in sorted({size for _, size, _ in earlier}):
        tables, _, totals = entries[entries[:, 1] == size].T
        window_sums, starts = np.unique(sums[size:] - sums[:-size], return_index=True)
        at = np.searchsorted(window_sums, totals)
        is_here = np.searchsorted(window_sums, totals, "right") > at
        yield Stretches(task, size, tables, is_here, starts[at[is_here]], values)


def repeated_rows(
    ids: np.ndarray,
    nats: np.ndarray,
    known: pd.DataFrame,
    stretches: Sequence[Stretches] | None,
    held_out: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Mark the new rows that certainly repeat an earlier table, and count other likely repeats.

    An earlier table recurs if at least half of the tasks that it shares with the new table have
    all of their rows from it here.

    Args:
        ids: The hash of each new row's task and values.
        nats: The surprisal of each new row being repeated by chance.
        known: The ``table``, ``task`` and ``id`` of the earlier rows whose own hash was kept.
        stretches: The stretches of all earlier rows, or ``None`` if ``known`` has every row.
        held_out: The ids of rows that are part of a stretch, but were not learned.
    """
    if nats.sum() < LIKELY_NATS:
        return np.zeros(len(ids), bool), 0
    if stretches is None:
        known_ids = known["id"].to_numpy()
        repeats = occurrences(row_hashes([known["table"].to_numpy(), known_ids]))
        earlier = known.assign(is_here=repeats < counts_in(known_ids, ids))
    else:
        rows = np.concatenate([np.empty((0, 4), np.uint64), *(part.rows() for part in stretches)])
        earlier = pd.DataFrame(rows, columns=[*known, "is_here"]).astype({"is_here": bool})
    recurs = earlier.groupby(["table", "task"])["is_here"].all().groupby("table").mean() >= 0.5
    recurring = earlier[earlier["table"].isin(recurs.index[recurs])]
    hits = recurring["id"][recurring["is_here"]].to_numpy(np.uint64)
    marks = matched(ids, hits)
    evidence = nats[marks].sum() - _log_choices(len(recurring), len(hits))
    evidence -= _log_choices(len(recurs), recurs.sum())
    marks &= ~matched(ids, held_out)
    if evidence > CERTAIN_NATS and len(hits) >= MIN_ROWS:
        return marks, _count_likely(known, ids[~marks], nats[~marks], hits)
    n_likely = int(marks.sum()) if evidence > LIKELY_NATS else 0
    return np.zeros_like(marks), max(n_likely, _count_likely(known, ids, nats, hits[:0]))


def _count_likely(known: pd.DataFrame, ids: np.ndarray, nats: np.ndarray, skip: np.ndarray) -> int:
    """Count the rows that equal known ones, if an earlier table has too many of them for chance."""
    known = known[~matched(known["id"].to_numpy(), skip)].drop_duplicates(["table", "id"])
    by_table = known["id"].map(pd.Series(nats).groupby(ids).min()).groupby(known["table"])
    evidence = by_table.sum() - _log_choices(by_table.size(), by_table.count())
    is_likely = len(evidence) and evidence.max() > LIKELY_NATS + math.log(len(evidence))
    return int(np.isin(ids, known["id"]).sum()) if is_likely else 0


def _log_choices(n: Any, k: Any) -> Any:
    """Return the logarithm of the binomial coefficient, ``n`` choose ``k``."""
    return -np.log1p(n) - betaln(k + 1, n - k + 1)


def overlaps(table: Table, target: str) -> np.ndarray:
    """Mark the rows that repeat an earlier file, where one of the two files contains the other.

    Nothing is marked if the rows are few, or if their values could repeat by chance.
    """
    rows, marks = table.rows, np.zeros(len(table), bool)
    if rows.index.nlevels != 2 or not table.source.several_files:
        return marks
    hashes = pd.util.hash_pandas_object(rows, index=False).to_numpy()
    earlier: list[set[tuple[int, int]]] = []
    for indices in Groups.of(pd.Series(rows.index.get_level_values(0))).rows().values():
        in_file = hashes[indices]
        keys = list(zip(in_file.tolist(), occurrences(in_file).tolist(), strict=True))
        file = set(keys)
        repeats = set().union(*(other for other in earlier if other <= file or file <= other))
        marks[indices] = [key in repeats for key in keys]
        earlier.append(file)
    if marks.sum() < MIN_ROWS:
        return np.zeros_like(marks)
    marked = table.without(~marks)
    columns = {column.name: _numbers_or_text(column) for column in marked.columns}
    y = columns.pop(marked.column(target).name)
    nats = surprisal(marked.names.to_numpy(object), list(columns.values()), y, None)
    return marks & (nats.sum() > CERTAIN_NATS)


def _numbers_or_text(column: Column) -> np.ndarray:
    numbers = pd.to_numeric(column.text.str.replace(",", "."), errors="coerce")
    return numbers.to_numpy(float) if numbers.notna().all() else column.text.to_numpy(object)
