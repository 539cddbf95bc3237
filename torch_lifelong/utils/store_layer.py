"""One layer of a store: a SQLite file that is written once, and never changes afterwards.

A record has a position in its table, a name and a value, all under checksums. A damaged SQLite
index could hide a name without any error, so each table has an index of its own under a checksum:
a sorted array of its names' hashes and positions.
"""

import json
import os
import re
import sqlite3
import sys
import threading
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

from torch_lifelong.errors import InputError

CHUNK = 500  # The most records in one query.
PART_BYTES = 2**24  # A longer value is cut into parts, as SQLite takes none over 1 GB.
Record: TypeAlias = tuple[int, bytes, bytes]  # a position, a name and a value
# A record's id is its table's number times SPAN, plus its position. Table 0 holds the manifest at
# position 0, and each other table's index at that table's number.
SPAN = 2**32
_SCHEMA = (
    "CREATE TABLE records (id INTEGER PRIMARY KEY, name, name_checksum, checksum, is_cut, value)",
    "CREATE TABLE parts (id, value)",
    "CREATE INDEX parts_by_id ON parts (id)",
)
# A view or a computed column in a file that is not trusted could take any time and memory.
_PLAIN_SCHEMA = re.compile(r'CREATE (TABLE|INDEX \w+ ON) (\w+|"[^"]*") \([\w ,]+\)')
# Python 3.12 and 3.13 cannot share a connection between threads without a lock. It is also held
# during a fork, so that a child never inherits a connection in the middle of a query.
_QUERYING = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_QUERYING.acquire,
        after_in_parent=_QUERYING.release,
        after_in_child=_QUERYING._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Table(NamedTuple):
    """What a layer holds of one table."""

    number: int
    size: int  # the number of names, counting those in the layers below
    is_whole: bool  # whether the layers below add nothing
    mean_bytes: int  # the mean size of this layer's values


class Database:
    """An open SQLite file, with or without a path, that threads and forked processes can share."""

    def __init__(self, connection: sqlite3.Connection, path: Path | None) -> None:
        self.connection, self.path = connection, path
        weakref.finalize(self, connection.close)

    def query(self, query: str, arguments: Sequence[Any] = ()) -> list[Any]:
        """Return the rows of a query."""
        try:
            with _QUERYING:
                return self.connection.execute(query, arguments).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_IO", "SQLITE_CANTOPEN")):
                raise OSError(f"Cannot read {self}: {error}.") from error
            raise self.damaged(str(error)) from error

    def table_names(self) -> list[str]:
        """Return the names of its SQL tables, and refuse a file that has more than plain tables."""
        entries = self.query("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        if not all(isinstance(sql, str) and _PLAIN_SCHEMA.fullmatch(sql) for _, sql in entries):
            raise self.damaged("its tables are not those of a store")
        return [name for name, _ in entries]

    def n_bytes(self) -> int:
        """Return the size of the file."""
        return self.query("PRAGMA page_count")[0][0] * self.query("PRAGMA page_size")[0][0]

    def copy_to(self, connection: sqlite3.Connection) -> None:
        """Fill an empty database with this one."""
        with _QUERYING:
            self.connection.backup(connection)

    def damaged(self, cause: str = "a checksum does not match") -> InputError:
        """Return the error for a file that is not as it was written."""
        return InputError(f"{self} is damaged: {cause}.")

    def __str__(self) -> str:
        return repr(str(self.path)) if self.path else "The temporary store"


class Layer:
    """Reads a layer.

    Attributes:
        generation: The identifier that its writer gave it.
        below: The ending of the file name, and the generation, of each layer that it lies on.
        tables: What it holds, by the table's name.
    """

    def __init__(self, database: Database) -> None:
        self.database, self.n_bytes = database, database.n_bytes()
        self._salt = 0
        self._indexes: dict[str, array[int]] = {}
        self._positions: dict[str, array[int]] = {}
        ((_, _, manifest),) = self._read(0, [0], has_values=True)
        self.generation, self.below, tables = json.loads(manifest)
        self.tables = {name: Table(*fields) for name, fields in tables.items()}
        self._salt = crc32(self.generation.encode())

    def find(self, table: str, names: Mapping[bytes, int], *, has_values: bool) -> Iterator[Record]:
        """Yield the records of these names, and of any others with the same hashes.

        Each name comes with its CRC-32.
        """
        index, positions = self._index(table), set()
        hashes = set(names.values())
        if len(index) < 8 * len(hashes):  # A pass through the index is then quicker than searching.
            positions = {entry % SPAN for entry in index if entry // SPAN in hashes}
        else:
            for first in [SPAN * name_hash for name_hash in hashes]:
                at = bisect_left(index, first)
                while at < len(index) and index[at] < first + SPAN:
                    positions.add(index[at] - first)
                    at += 1
        ordered = sorted(positions)
        for start in range(0, len(ordered), CHUNK):
            chunk = ordered[start : start + CHUNK]
            yield from self._read(self.tables[table].number, chunk, has_values=has_values)

    def between(self, table: str, start: int, stop: int, *, has_values: bool) -> list[Record]:
        """Return the records that it has of up to ``CHUNK`` consecutive positions."""
        number, size, is_whole, _ = self.tables[table]
        if is_whole:
            return self._read(number, range(start, min(stop, size)), has_values=has_values)
        if table not in self._positions:
            self._positions[table] = array("Q", sorted(e % SPAN for e in self._index(table)))
        held = self._positions[table]
        positions = held[bisect_left(held, start) : bisect_left(held, stop)]
        return self._read(number, positions, has_values=has_values)

    def _index(self, table: str) -> "array[int]":
        if table not in self._indexes:
            ((_, _, packed),) = self._read(0, [self.tables[table].number], has_values=True)
            self._indexes[table] = array("Q", packed)
        return self._indexes[table]

    def _read(self, number: int, positions: Sequence[int], *, has_values: bool) -> list[Record]:
        """Read and check the records at ascending positions, all of which must be there."""
        if not positions:
            return []
        first = number * SPAN
        ids = [first + position for position in positions]
        columns = "checksum, is_cut, value" if has_values else "0, 0, x''"
        query = f"SELECT id, name, name_checksum, {columns} FROM records WHERE id "
        if ids[-1] - ids[0] < len(ids):
            rows = self.database.query(query + "BETWEEN ? AND ?", (ids[0], ids[-1]))
        else:
            rows = self.database.query(query + f"IN ({','.join('?' * len(ids))}) ORDER BY id", ids)
        if [row[0] for row in rows] != ids:
            raise self.database.damaged("a record is missing")
        records = []
        try:
            for id_, name, name_checksum, checksum, is_cut, value in rows:
                if is_cut:
                    query = "SELECT value FROM parts WHERE id = ? ORDER BY rowid"
                    value = b"".join(part for (part,) in self.database.query(query, (id_,)))
                if name_checksum != _name_checksum(self._salt, id_, name) or (
                    has_values and checksum != crc32(value, name_checksum)
                ):
                    raise self.database.damaged()
                records.append((id_ % SPAN, name, value))
        except TypeError as error:  # Damage has turned bytes into a number or text.
            raise self.database.damaged() from error
        return records


class LayerWriter:
    """Fills an empty database with a layer: call ``add`` for each table, and then ``finish``."""

    def __init__(self, connection: sqlite3.Connection, generation: str) -> None:
        self._connection, self._generation = connection, generation
        self._salt = crc32(generation.encode())
        self._part_bytes = min(PART_BYTES, connection.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) // 2)
        self._tables: dict[str, Table] = {}
        connection.execute("BEGIN")
        for statement in _SCHEMA:
            connection.execute(statement)

    def add(self, table: str, records: Iterable[Record], size: int, *, is_whole: bool) -> None:
        """Write a table's records, in any order, and their index."""
        number, index, n_bytes = len(self._tables) + 1, [], 0

        def noted() -> Iterator[Record]:
            nonlocal n_bytes
            for record in records:
                index.append(crc32(record[1]) * SPAN + record[0])
                n_bytes += len(record[2])
                yield record

        self._insert(number, noted(), self._salt)
        index.sort()
        self._insert(0, [(number, b"index", array("Q", index).tobytes())], self._salt)
        self._tables[table] = Table(number, size, is_whole, n_bytes // max(len(index), 1))

    def finish(self, below: Sequence[tuple[str, str]]) -> None:
        """Write the manifest, and commit. ``below`` is as in ``Layer``."""
        manifest = json.dumps([self._generation, below, self._tables]).encode()
        self._insert(0, [(0, b"manifest", manifest)], 0)
        self._connection.execute("COMMIT")

    def _insert(self, number: int, records: Iterable[Record], salt: int) -> None:
        def rows() -> Iterator[tuple[Any, ...]]:
            for position, name, value in records:
                name_checksum = _name_checksum(salt, id_ := number * SPAN + position, name)
                if is_cut := len(value) > self._part_bytes:
                    self._insert_parts(id_, memoryview(value))
                checksum = crc32(value, name_checksum)
                yield id_, name, name_checksum, checksum, int(is_cut), b"" if is_cut else value

        self._connection.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", rows())

    def _insert_parts(self, id_: int, value: memoryview) -> None:
        step = self._part_bytes
        parts = ((id_, value[start : start + step]) for start in range(0, len(value), step))
        self._connection.executemany("INSERT INTO parts VALUES (?, ?)", parts)


def _name_checksum(salt: int, id_: int, name: bytes) -> int:
    """Bind a name to its table, its position and its layer."""
    return crc32(id_.to_bytes(8) + name, salt)
