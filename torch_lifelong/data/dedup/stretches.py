"""Recognising earlier rows by the sum of their hashes, where the hashes themselves are not kept.

A "stretch" is one task's rows in one table. A sum ignores order, so a stretch is recognised
wherever its rows recur next to each other within their task.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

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
