"""The store: a SQLite file of tables that map names to byte strings.

A reader sees the file as it was when the reader opened it. Each table keeps its names in insertion
order. The file is in write-ahead log mode, so a writer and its readers never wait for each other.
"""

import os
import sqlite3
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch_lifelong.errors import InputError

CHUNK = 500  # The most names in one query, and the most rows that are fetched at a time.


class Changes(NamedTuple):
    """The changes to one table, in the order in which they are applied."""

    is_cleared: bool
    removed: Iterable[str]
    written: Iterable[tuple[str, bytes]]
    size: int  # the number of names afterwards


class Snapshot:
    """A read-only view of a store at one moment. It never changes, so copies of a model share it.

    Args:
        path: The store's file.
        owner: An object to keep alive as long as the snapshot, such as a temporary folder.

    Attributes:
        generation: The identifier that the last writer gave to its transaction.
        sizes: The number of names in each table.
    """

    def __init__(self, path: Path, owner: object = None) -> None:
        self.path, self.owner = path.resolve(), owner
        # In a read-only folder SQLite cannot lock, so writers are noticed by the file's time.
        is_unlocked = not (os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
        self._modified = path.stat().st_mtime_ns if is_unlocked else None
        address = f"{self.path.as_uri()}?{'immutable=1' if is_unlocked else 'mode=rw'}"
        with self._reading():
            self._connection = _connect(address)
            weakref.finalize(self, self._connection.close)
            self._connection.execute("BEGIN")
        rows = self._query("SELECT name, size, generation FROM tables")
        self.sizes: dict[str, int] = {name: size for name, size, _ in rows}
        self.generation: str = rows[0][2] if rows else ""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def get(self, table: str, names: Sequence[str]) -> dict[str, bytes]:
        """Return a table's values for these names. Unknown names are skipped."""
        values: dict[str, bytes] = {}
        for start in range(0, len(names), CHUNK):
            keys = list(map(_key, names[start : start + CHUNK]))
            values.update(self._values(table, f"name IN ({','.join('?' * len(keys))})", keys))
        return values

    def items(self, table: str) -> Iterator[tuple[str, bytes]]:
        """Iterate over a table's names and values in order."""
        for start in range(0, self._last_rowid(table), CHUNK):
            yield from self._values(table, "rowid > ? AND rowid <= ?", (start, start + CHUNK))

    def names(self, table: str, start: int = 0, stop: int | None = None) -> list[str]:
        """Return a slice of a table's names."""
        size = self.sizes[table]
        stop = size if stop is None else min(stop, size)
        if self._last_rowid(table) == size:  # no name was removed, so row ids are positions
            clause = "WHERE rowid > ?1 ORDER BY rowid LIMIT ?2"
        else:
            clause = "ORDER BY rowid LIMIT ?2 OFFSET ?1"
        query = f"SELECT name FROM {_quoted(table)} {clause}"
        return [_name(key) for (key,) in self._query(query, (start, max(stop - start, 0)))]

    def copy_to(self, connection: sqlite3.Connection) -> None:
        """Fill an empty database with this one."""
        self._connection.backup(connection)
        self._query("SELECT 1")  # any query raises if a writer changed an unlocked file

    def fold_log(self) -> None:
        """Checkpoint the log into the file, as far as readers allow. No writer may be active."""
        self._query("COMMIT")
        self._query("PRAGMA wal_checkpoint(PASSIVE)")
        self._query("BEGIN")
        self._query("SELECT * FROM tables")  # the first read fixes what the transaction sees

    def _last_rowid(self, table: str) -> int:
        return int(self._query(f"SELECT max(rowid) FROM {_quoted(table)}")[0][0] or 0)

    def _values(self, table: str, where: str, arguments: Sequence[Any]) -> list[tuple[str, bytes]]:
        query = f"SELECT name, value, checksum FROM {_quoted(table)} WHERE {where}"
        rows = self._query(query, arguments)
        if any(zlib.crc32(value) != checksum for _, value, checksum in rows):
            raise InputError(f"{str(self.path)!r} is damaged: a checksum does not match.")
        return [(_name(key), value) for key, value, _ in rows]

    def _query(self, query: str, arguments: Sequence[Any] = ()) -> list[Any]:
        with self._reading():
            return self._connection.execute(query, arguments).fetchall()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise InputError(f"{str(self.path)!r} is damaged or unreadable: {error}.") from error
        finally:
            if self._modified is not None and self._modified != self.path.stat().st_mtime_ns:
                raise InputError(f"{str(self.path)!r} has been updated. Load the model again.")


def write(
    path: Path, tables: Mapping[str, Changes], generation: str, start: Snapshot | None = None
) -> None:
    """Change a store in one transaction. With ``start``, a new store begins as a copy of it."""
    is_new = not path.exists()
    try:
        with closing(_connect(path.resolve().as_uri())) as connection:
            # Nothing refers to a new file until it is complete, so it needs no log.
            connection.execute(f"PRAGMA journal_mode = {'OFF' if is_new else 'WAL'}")
            if start:
                start.copy_to(connection)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")  # overwrites forgotten tasks' data
            connection.execute("BEGIN IMMEDIATE")
            connection.execute("CREATE TABLE IF NOT EXISTS tables (name, size, generation)")
            for (name,) in connection.execute("SELECT name FROM tables").fetchall():
                if name not in tables or tables[name].is_cleared:
                    connection.execute(f"DROP TABLE {_quoted(name)}")
            connection.execute("DELETE FROM tables")
            for name, changes in tables.items():
                _apply(connection, _quoted(name), changes)
                row = name, changes.size, generation
                connection.execute("INSERT INTO tables VALUES (?, ?, ?)", row)
            connection.execute("COMMIT")
            connection.execute("PRAGMA journal_mode = WAL")
    except sqlite3.Error as error:
        raise OSError(f"Cannot write {str(path)!r}: {error}.") from error


def _apply(connection: sqlite3.Connection, table: str, changes: Changes) -> None:
    connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (name UNIQUE, checksum, value)")
    removed = ((_key(name),) for name in changes.removed)
    connection.executemany(f"DELETE FROM {table} WHERE name = ?", removed)
    connection.executemany(
        f"INSERT INTO {table} VALUES (?, ?, ?) ON CONFLICT (name) "
        "DO UPDATE SET checksum = excluded.checksum, value = excluded.value",
        ((_key(name), zlib.crc32(value), value) for name, value in changes.written),
    )


def _connect(address: str) -> sqlite3.Connection:
    return sqlite3.connect(address, 60, isolation_level=None, check_same_thread=False, uri=True)


def _quoted(table: str) -> str:
    return '"' + table.replace('"', '""') + '"'


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _name(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
