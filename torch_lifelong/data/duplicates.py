"""Which rows a model has been given, in a few numbers for each task of each table."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from torch_lifelong.data.parsing import rows_by_name
from torch_lifelong.data.table import Table
from torch_lifelong.errors import warn

# Fewer rows than this may well recur by chance.
FEW_ROWS = 5


@dataclass
class SeenRows:
    """Knows earlier rows in any order of their own, or as one stretch among a task's new ones.

    Attributes:
        entries: By task: the table's number, how many rows it had, and the sum of their hashes.
    """

    entries: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)
    n_tables: int = 0

    def record(self, names: pd.Series, hashes: np.ndarray, learned: Iterable[str]) -> None:
        """Note one table's rows, of the tasks that were learned."""
        groups = rows_by_name(names)
        for name in filter(groups.__contains__, dict.fromkeys(learned)):
            entry = (self.n_tables, len(groups[name]), int(hashes[groups[name]].sum()))
            self.entries.setdefault(name, []).append(entry)
        self.n_tables += 1

    def repeated(self, names: pd.Series, hashes: np.ndarray) -> np.ndarray:
        """Mark the rows that came in an earlier table.

        A few rows can recur by chance, so most tasks that the two tables share must agree. If
        that makes only a few rows in all, they are pointed out and not marked.
        """
        votes: Counter[int] = Counter()
        matched: Counter[int] = Counter()
        stretches = []
        for name, own in rows_by_name(names).items():
            sums = np.concatenate([np.zeros(1, np.uint64), hashes[own].cumsum()])
            for table, size, total in self.entries.get(name, ()):
                starts = np.flatnonzero(sums[size:] - sums[:-size] == np.uint64(total))
                votes[table] += 1 if len(starts) else -1
                matched[table] += size if len(starts) else 0
                stretches.append((table, own, size, starts))
        marks = np.zeros(len(hashes), bool)
        agreed = {table: count for table, count in matched.items() if count and votes[table] >= 0}
        if any(count < FEW_ROWS for count in agreed.values()):
            message = "A few rows equal those of an earlier table. They are too few to be sure of"
            warn(f"{message}, and are learned again.")
        for table, own, size, starts in stretches:
            if agreed.get(table, 0) >= FEW_ROWS:
                for start in starts[~marks[own[starts]]][:1]:
                    marks[own[start : start + size]] = True
        return marks


def row_hashes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Hash each row of some columns of floats or objects. Saved models rely on the formula."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in map(_bits, columns):  # SplitMix64's mixer
        hashes = (hashes ^ column) + np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ hashes >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        hashes = (hashes ^ hashes >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        hashes ^= hashes >> np.uint64(31)
    return hashes


def _bits(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        with np.errstate(over="ignore"):  # single precision, as formats differ in the last digits
            return (column + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)
    codes, distinct = pd.factorize(column)
    digests = b"".join(hashlib.sha256(ascii(each).encode()).digest()[:8] for each in distinct)
    return np.frombuffer(digests, "<u8")[codes]


def overlaps(table: Table) -> np.ndarray:
    """Mark the rows of a file that holds all of an earlier file's, or that lies within one."""
    rows, seen = table.rows, np.zeros(len(table), bool)
    if rows.index.nlevels != 2 or not table.source.several_files:
        return seen
    hashes = pd.util.hash_pandas_object(rows, index=False).to_numpy()
    earlier: list[set[tuple[int, int]]] = []
    for indices in rows_by_name(pd.Series(rows.index.get_level_values(0))).values():
        own = pd.Series(hashes[indices])
        keys = list(zip(own.tolist(), own.groupby(own).cumcount().tolist(), strict=True))
        held = set(keys)
        again = set().union(*(each for each in earlier if each <= held or held <= each))
        seen[indices] = [key in again for key in keys]
        earlier.append(held)
    return seen
