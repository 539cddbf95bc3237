"""A record of the rows that a model has been given, by task, to recognise them if they recur.

It keeps either a hash of every row, or something smaller: for each task of each table, the number
of rows and the sum of their hashes (a "stretch"), and the hashes of only the task's latest rows.
A sum ignores order, so a stretch is recognised wherever its rows recur together within their task.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from torch_lifelong.core.state.task_map import Codec, Json, TaskMap
from torch_lifelong.data.dedup.hashing import matched, name_hashes
from torch_lifelong.data.dedup.overlap import Stretch, Stretches, find_stretches, repeated_rows
from torch_lifelong.data.groups import Groups

LATEST_ROWS = 32  # The number of a task's latest rows whose hashes are kept beside its stretches.
MAX_SEARCHED_TASKS = 5_000  # Up to this many tasks, all are searched for rows that changed task.
TASK, TABLE, KEY, VALUES = range(4)  # The columns of an array of row hashes.
_ROW_BYTES = 32  # The size of one row of that array: four uint64 values.


class Digest(NamedTuple):
    """A table's rows as three hashes each: of the task, of the key (or 0), and of the values."""

    groups: Groups
    tasks: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def select(self, rows: np.ndarray) -> "Digest":
        """Return the marked rows."""
        groups = self.groups.select(rows)
        return Digest(groups, self.tasks[rows], self.keys[rows], self.values[rows])


class SeenRows:
    """The hashes and stretches of the rows that a model has learned.

    Attributes:
        entries: By task name, its stretches. It is empty if every row's hash is kept.
        rows: By the task's hash, the bytes of an array ``(n, 4)`` of single rows' hashes.
        held_out: The same for rows that are part of a stretch, but were not learned.
    """

    def __init__(self) -> None:
        self.entries: TaskMap[list[Stretch]] = TaskMap(Json())
        self.rows: TaskMap[bytes] = TaskMap(Codec())
        self.held_out: TaskMap[bytes] = TaskMap(Codec())
        self.n_tables = 0

    def task_maps(self) -> dict[str, TaskMap[Any]]:
        """Return everything that is kept by task, under the names of the store's tables."""
        return {f"seen.{key}": vars(self)[key] for key in ("entries", "rows", "held_out")}

    def plain(self) -> dict[str, Any]:
        """Return the contents as plain values and tensors, to be saved."""
        plain = {"entries": dict(self.entries.items()), "n_tables": self.n_tables}
        for key in ("rows", "held_out"):
            plain[key] = torch.tensor(_rows_of(vars(self)[key]).view(np.int64))
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Rebuild the record from the result of ``plain``."""
        seen = cls()
        seen.entries.put(plain["entries"].items())
        seen.n_tables = plain["n_tables"]
        for key in ("rows", "held_out"):
            _replace(vars(seen)[key], [], plain[key].numpy().view(np.uint64))
        return seen

    def part(self, names: Sequence[str]) -> "SeenRows":
        """Return a copy for some tasks, which a worker can add to and then hand to ``merge``."""
        part, keys = SeenRows(), _task_keys(names)
        # Include one more task, from which ``record`` can tell whether stretches are in use.
        part.entries = self.entries.part([*names, *self.entries.names[:1]])
        part.rows = self.rows.part([*keys, *self.rows.names[:1]])
        part.held_out, part.n_tables = self.held_out.part(keys), self.n_tables
        return part

    def merge(self, part: "SeenRows", names: Sequence[str], *, is_added: bool) -> None:
        """Adopt the record of some tasks from ``part``, in addition to ours or in its place."""
        keys = _task_keys(names)
        entries = dict(part.entries.part(names).items())
        rows = dict(part.rows.part(keys).raw_items())
        if is_added:
            for name, old in self.entries.part(names).items():
                entries[name] = old + entries.get(name, [])
            start = -LATEST_ROWS * _ROW_BYTES if entries else 0
            for key, old_rows in self.rows.part(keys).raw_items():
                rows[key] = (old_rows + rows.get(key, b""))[start:]
        self.entries.put(entries.items())
        self.rows.put(rows.items())
        if self.held_out:
            _replace(self.held_out, keys, _rows_of(part.held_out, keys))
        self.n_tables = max(self.n_tables, part.n_tables)

    def knows_any(self, names: Sequence[str]) -> bool:
        """Tell whether any of these tasks has had rows."""
        return any(self.entries.lookup(names)) or any(self.rows.lookup(_task_keys(names)))

    def record(self, given: Digest, learned: np.ndarray, *, keeps_all: bool) -> None:
        """Record a table whose ``learned`` rows are marked. ``keeps_all`` keeps all row hashes."""
        number = np.full_like(given.tasks, self.n_tables)
        rows = np.column_stack([given.tasks, number, given.keys, given.values])
        # A record that began with every row's hash stays that way.
        keeps_all = keeps_all or (len(self.rows) > 0 and not self.entries)
        groups, order = given.groups, given.groups.order
        keys = list(map(str, given.tasks[order[groups.starts]].tolist()))
        counts = np.bincount(groups.codes[learned], minlength=len(keys))
        new = rows[order[learned[order]]].tobytes()
        start = 0 if keeps_all else -LATEST_ROWS * _ROW_BYTES
        stops = (_ROW_BYTES * counts.cumsum()).tolist()
        spans = zip(keys, self.rows.lookup(keys), [0, *stops], stops, strict=False)
        self.rows.put((k, ((old or b"") + new[a:b])[start:]) for k, old, a, b in spans if b > a)
        self.n_tables += 1
        if keeps_all:
            return
        # A stretch has all the rows of a task that learned any, less those already in a stretch.
        is_new, held_out = (counts > 0)[groups.codes], _rows_of(self.held_out, keys)
        if len(held_out) or not learned.all():
            is_new &= ~matched(_ids(rows), _ids(held_out))
            held_out = held_out[~matched(_ids(held_out), _ids(rows[learned]))]
            _replace(self.held_out, keys, np.concatenate([held_out, rows[is_new & ~learned]]))
        sizes = np.bincount(groups.codes[is_new], minlength=len(keys)).tolist()
        sums = np.add.reduceat((given.values * is_new)[order], groups.starts).tolist()
        self.entries.lookup(groups.names)  # fills the cache with one read of the store
        self.entries.put(
            (name, [*self.entries.get(name, ()), (self.n_tables - 1, size, total)])
            for name, size, total in zip(groups.names, sizes, sums, strict=True)
            if size
        )

    def forget(self, names: Sequence[str]) -> None:
        """Remove everything that is recorded of some tasks."""
        for name, key in zip(names, _task_keys(names), strict=True):
            self.entries.pop(name, None)
            self.rows.pop(key, None)
            self.held_out.pop(key, None)

    def remove(self, given: Digest, by: int) -> None:
        """Remove the hashes of rows, which are matched by the column ``KEY`` or ``VALUES``."""
        ids = given.tasks ^ (given.keys if by == KEY else given.values)
        keys = _task_keys(given.groups.names)
        known = _rows_of(self.rows, keys)
        _replace(self.rows, keys, known[~matched(known[:, TASK] ^ known[:, by], ids)])

    def by_key(self, given: Digest) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rows whose key is known, and the rows whose key and values are both known."""
        rows = _rows_of(self.rows, _task_keys(given.groups.names))
        ids, known = given.tasks ^ given.keys, rows[:, TASK] ^ rows[:, KEY]
        return np.isin(ids, known), np.isin(ids ^ given.values, known ^ rows[:, VALUES])

    def elsewhere(self, given: Digest) -> np.ndarray:
        """Mark rows whose key and values are known in any task, if keys are unique across tasks."""
        is_small = self.rows.snapshot is None and len(self.rows) <= MAX_SEARCHED_TASKS
        rows = _rows_of(self.rows, None if is_small else _task_keys(given.groups.names))
        keys, tasks = rows[:, KEY], rows[:, TASK]
        marks = np.isin(given.keys ^ given.values, keys ^ rows[:, VALUES])
        return marks & bool(marks.any() and pd.Index(keys).is_unique and (tasks != tasks[0]).any())

    def repeated(self, given: Digest, surprise: Callable[[], np.ndarray]) -> tuple[np.ndarray, int]:
        """Mark certain repeats, and count likely ones. ``surprise`` is called only on a match."""
        ids, keys = given.tasks ^ given.values, _task_keys(given.groups.names)
        rows = _rows_of(self.rows, keys)
        stretches: list[Stretches] | None = None
        if self.entries:
            self.entries.lookup(given.groups.names)  # fills the cache with one read of the store
            stretches = []
            for name, at in given.groups.rows().items():
                if earlier := self.entries.get(name):
                    stretches += find_stretches(earlier, given.values[at], given.tasks[at[0]])
        has_stretch = any(part.is_here.any() for part in stretches or ())
        if not (has_stretch or np.isin(ids, _ids(rows)).any()):
            return np.zeros(len(ids), bool), 0
        known = pd.DataFrame({"table": rows[:, TABLE], "task": rows[:, TASK], "id": _ids(rows)})
        return repeated_rows(ids, surprise(), known, stretches, _ids(_rows_of(self.held_out, keys)))


def _task_keys(names: Sequence[str]) -> list[str]:
    """Return the keys of tasks in ``rows`` and ``held_out``: their names' hashes, as text."""
    return list(map(str, name_hashes(names).tolist()))


def _rows_of(task_map: TaskMap[bytes], keys: Sequence[str] | None = None) -> np.ndarray:
    """Return the row hashes ``(n, 4)`` of the tasks ``keys``, or by default of all tasks."""
    parts = task_map.values() if keys is None else filter(None, task_map.lookup(keys))
    return np.frombuffer(b"".join(parts), "<u8").reshape(-1, 4)


def _replace(task_map: TaskMap[bytes], keys: Sequence[str], rows: np.ndarray) -> None:
    """Replace all the row hashes of the tasks ``keys`` with ``rows``."""
    groups = Groups.of(pd.Series(rows[:, TASK])).rows()
    by_task = {str(task): rows[indices].tobytes() for task, indices in groups.items()}
    for key, old in zip(keys, task_map.lookup(keys), strict=True):
        if old is not None and key not in by_task:
            del task_map[key]
    task_map.put(by_task.items())


def _ids(rows: np.ndarray) -> np.ndarray:
    """Combine each row's hashes of its task and its values into one."""
    return rows[:, TASK] ^ rows[:, VALUES]
