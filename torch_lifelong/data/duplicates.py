"""Which rows a model has been given, and which rows of a table come again."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import betaln

from torch_lifelong.data.chance import surprisal
from torch_lifelong.data.hashing import counts_in, matched, occurrences, row_hashes
from torch_lifelong.data.parsing import Column, rows_by_name
from torch_lifelong.data.table import Table

# The nats beyond chance at which rows are left out, if they are not too few; and pointed out.
SURE, FEW_ROWS, LIKELY = 12.0, 5, 4.0
# So many of a task's latest rows are known one by one, where the others are known by their sums.
LATEST = 32
TASK, TABLE, KEY, VALUES = range(4)


class Digest(NamedTuple):
    """A table's rows as hashes: of their task, their key or 0, and their values."""

    names: pd.Series
    tasks: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def select(self, rows: np.ndarray) -> "Digest":
        """Return the marked rows."""
        return Digest(self.names[rows], self.tasks[rows], self.keys[rows], self.values[rows])


@dataclass
class SeenRows:
    """Knows the rows that were learned: each one, or in a few numbers for each task of a table.

    Attributes:
        entries: By task: the table's number, how many rows it had, and the sum of their hashes.
            So they are known in any order of their own, or as one stretch among new ones.
        rows: The hashes of single rows, with the columns ``TASK``, ``TABLE``, ``KEY``, ``VALUES``.
        held_out: The same for rows that count in ``entries``, but were not learned.
    """

    entries: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)
    n_tables: int = 0
    rows: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.uint64))
    held_out: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.uint64))

    def plain(self) -> dict[str, Any]:
        """Return what is saved."""
        arrays = {key: vars(self)[key].view(np.int64) for key in ("rows", "held_out")}
        return vars(self) | {key: torch.tensor(each) for key, each in arrays.items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Undo ``plain``."""
        keys = plain.keys() & {"rows", "held_out"}
        return cls(**plain | {key: plain[key].numpy().view(np.uint64) for key in keys})

    def record(self, given: Digest, learned: np.ndarray, *, each: bool) -> None:
        """Note one table, of which some rows were learned. With ``each``, keep all their hashes."""
        number = np.full_like(given.tasks, self.n_tables)
        rows = np.column_stack([given.tasks, number, given.keys, given.values])
        each = each or (len(self.rows) > 0 and not self.entries)  # as it has begun
        self.rows, self.n_tables = np.concatenate([self.rows, rows[learned]]), self.n_tables + 1
        if each:
            return
        self.rows = self.rows[occurrences(self.rows[::-1, TASK])[::-1] < LATEST]
        is_counted = matched(_ids(rows), _ids(self.held_out))
        waiting = self.held_out[~matched(_ids(self.held_out), _ids(rows[learned]))]
        for name, rows_of_task in rows_by_name(given.names).items():
            if learned[rows_of_task].any() and len(own := rows_of_task[~is_counted[rows_of_task]]):
                entry = (self.n_tables - 1, len(own), int(given.values[own].sum()))
                self.entries.setdefault(name, []).append(entry)
        passed = ~learned & ~is_counted & np.isin(given.tasks, given.tasks[learned])
        self.held_out = np.concatenate([waiting, rows[passed]])

    def forget(self, names: list[str]) -> None:
        """Take out all that is known of some tasks."""
        tasks = row_hashes([np.array(names, object)])
        self.rows, self.held_out = (
            each[~np.isin(each[:, TASK], tasks)] for each in (self.rows, self.held_out)
        )
        for name in names:
            self.entries.pop(name, None)

    def remove(self, given: Digest, by: int) -> None:
        """Take out rows, found by their ``KEY`` or by their ``VALUES``."""
        own = given.tasks ^ (given.keys if by == KEY else given.values)
        self.rows = self.rows[~matched(self.rows[:, TASK] ^ self.rows[:, by], own)]

    def by_key(self, given: Digest) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rows whose key is known, and those of them whose values are as they were."""
        own, known = given.tasks ^ given.keys, self.rows[:, TASK] ^ self.rows[:, KEY]
        near = matched(known, own)
        return np.isin(own, known[near]), np.isin(
            own ^ given.values, known[near] ^ self.rows[near, VALUES]
        )

    def elsewhere(self, given: Digest) -> np.ndarray:
        """Mark the rows that another task has, if no two tasks have had one key so far."""
        marks = np.isin(given.keys ^ given.values, self.rows[:, KEY] ^ self.rows[:, VALUES])
        keys, tasks = self.rows[:, KEY], self.rows[:, TASK]
        return marks & bool(marks.any() and pd.Index(keys).is_unique and (tasks != tasks[0]).any())

    def repeated(self, given: Digest, surprise: np.ndarray) -> tuple[np.ndarray, int]:
        """Mark the rows of earlier tables that this one holds, unless chance could explain that.

        A table is held if most of the tasks that the two share have all their rows of it here.
        Also return how many other rows are likely to have come before.
        """
        ids = given.tasks ^ given.values
        if surprise.sum() < LIKELY:
            return np.zeros(len(ids), bool), 0
        known = self.rows[pd.Series(self.rows[:, TASK]).isin(given.tasks)]
        found = pd.DataFrame({"table": known[:, TABLE], "task": known[:, TASK], "id": _ids(known)})
        if self.entries:
            latest, found = found, self._stretches(given)
        else:
            latest = found
            repeats = occurrences(row_hashes([known[:, TABLE], _ids(known)]))
            found["is_here"] = repeats < counts_in(_ids(known), ids)
        is_whole = found.groupby(["table", "task"])["is_here"].all().groupby("table").mean() >= 0.5
        held = found[found["table"].isin(is_whole.index[is_whole])]
        hits = held["id"][held["is_here"]].to_numpy(np.uint64)
        marks = matched(ids, hits)
        tables = _log_choices(len(is_whole), is_whole.sum())
        evidence = surprise[marks].sum() - _log_choices(len(held), len(hits)) - tables
        marks &= ~matched(ids, _ids(self.held_out))
        if evidence > SURE and len(hits) >= FEW_ROWS:
            return marks, self._likely(latest, ids[~marks], surprise[~marks], hits)
        likely = self._likely(latest, ids, surprise, hits[:0])
        return np.zeros_like(marks), max(likely, int(marks.sum()) * bool(evidence > LIKELY))

    def _stretches(self, given: Digest) -> pd.DataFrame:
        """List the rows of ``entries`` for the given tasks, with the ``id`` of any that is here."""
        parts = [np.empty((0, 4), np.uint64)]
        for name, own in rows_by_name(given.names).items():
            entries = np.array(self.entries.get(name, ()), np.uint64).reshape(-1, 3)
            task, values = given.tasks[own[0]], given.values[own]
            sums = np.concatenate([np.zeros(1, np.uint64), values.cumsum()])
            for size in np.unique(entries[:, 1]).tolist():
                tables, _, totals = entries[entries[:, 1] == size].T
                starts = pd.Series(sums[size:] - sums[:-size]).drop_duplicates()
                at = pd.Index(starts).get_indexer(totals)
                ids = np.zeros((len(at), size), np.uint64)
                first = starts.index.to_numpy()[at[at >= 0], None]
                ids[at >= 0] = values[first + np.arange(size)] ^ task
                columns = tables[:, None], task, ids, (at >= 0)[:, None].astype(np.uint64)
                parts.append(np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, 4))
        found = pd.DataFrame(np.concatenate(parts), columns=["table", "task", "id", "is_here"])
        return found.astype({"is_here": bool})

    @staticmethod
    def _likely(
        known: pd.DataFrame, ids: np.ndarray, surprise: np.ndarray, explained: np.ndarray
    ) -> int:
        """Count the rows that equal known ones, if some table has too many of them for chance."""
        known = known[~matched(known["id"].to_numpy(), explained)].drop_duplicates(["table", "id"])
        nats = known["id"].map(pd.Series(surprise).groupby(ids).min()).groupby(known["table"])
        scores = nats.sum() - _log_choices(nats.size(), nats.count())
        is_likely = len(scores) and scores.max() > LIKELY + math.log(len(scores))
        return int(np.isin(ids, known["id"]).sum()) if is_likely else 0


def _ids(rows: np.ndarray) -> np.ndarray:
    found: np.ndarray = rows[:, TASK] ^ rows[:, VALUES]
    return found


def _log_choices(n: Any, k: Any) -> Any:
    return -np.log1p(n) - betaln(k + 1, n - k + 1)


def overlaps(table: Table, target: str) -> np.ndarray:
    """Mark the rows of a file that holds all of an earlier file's, or that lies within one.

    Files of a few rows, or of values that could recur by chance, are not judged so.
    """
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
    if seen.sum() < FEW_ROWS:
        return seen & False
    marked = table.without(~seen)
    columns = {each.name: _rough_values(each) for each in marked.columns}
    y = columns.pop(marked.column(target).name)
    nats = surprisal(marked.names.to_numpy(object), list(columns.values()), y, None)
    return seen & (nats.sum() > SURE)


def _rough_values(column: Column) -> np.ndarray:
    numbers = pd.to_numeric(column.text.str.replace(",", "."), errors="coerce")
    found: np.ndarray = (
        numbers.to_numpy(float) if numbers.notna().all() else column.text.to_numpy(object)
    )
    return found
