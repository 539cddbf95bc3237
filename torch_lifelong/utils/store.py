"""The store: tables that map names to byte strings, each in the order of insertion.

A store is a stack of layers, in which a record hides any below it at the same position. The lowest
layer is the file at the store's path. The others are its log, and their names end in ``-1``, ``-2``
and so on. A write adds a layer, into which it folds the newest ones once they are many.

No file changes once it has its name, so a reader needs no locks, which a process would lose by
forking or by copying the file. A reader keeps its files open, even after a writer has deleted them.
"""

import glob
import os
import re
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias
from uuid import uuid4
from zlib import crc32

from torch_lifelong.errors import InputError
from torch_lifelong.utils.permissions import Permissions
from torch_lifelong.utils.store_format_2 import Format2Layer
from torch_lifelong.utils.store_layer import CHUNK, Database, Layer, LayerWriter, Record

CHUNK_BYTES = 2**25  # About the most bytes of values that are held while a table is passed through.
FOLDING_RATIO = 3  # A layer of the log is folded once those above it are this many times its size.
TEMPORARY_RATIO = 15  # The same for temporary layers, which the next save rewrites in any case.
AnyLayer: TypeAlias = Layer | Format2Layer


class Changes(NamedTuple):
    """The changes to one table, in the order in which they are applied."""

    is_cleared: bool
    removed: Iterable[str]
    written: Iterable[tuple[str, bytes]]
    size: int  # the number of names afterwards
    erases: bool = False  # whether the earlier values hold something that must not stay on disk


class Snapshot:
    """A read-only view of a store at one moment. It never changes, so copies of a model share it.

    Attributes:
        path: The store's path, or ``None`` if all the layers are temporary.
        generation: The identifier that the last writer to that path gave to its changes.
        sizes: The number of names in each table.
        holds_erased: Whether a temporary layer hides values that must not stay on disk.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.resolve()
        self.layers = _open_layers(self.path) if self.path else []
        self.generation: str = self.layers[-1].generation if self.layers else ""
        self.holds_erased = False
        self._measure()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def get(self, table: str, names: Sequence[str]) -> dict[str, bytes]:
        """Return a table's values for these names. Unknown names are skipped."""
        return {name: value for name, (_, _, value) in self._find(table, names, True).items()}

    def items(self, table: str) -> Iterator[tuple[str, bytes]]:
        """Iterate over a table's names and values in order."""
        records = _scan(self.layers, table, range(self.sizes[table]), has_values=True)
        return ((_name(key), value) for _, key, value in records)

    def names(self, table: str, start: int = 0, stop: int | None = None) -> list[str]:
        """Return a slice of a table's names."""
        positions = range(self.sizes[table])[start:stop]
        return [_name(key) for _, key, _ in _scan(self.layers, table, positions, has_values=False)]

    def with_changes(self, tables: Mapping[str, Changes]) -> Self:
        """Return a snapshot with one more layer, in a temporary file that has no name.

        The system frees such a file however the process ends.
        """
        n_kept, database = self._n_unfolded(TEMPORARY_RATIO), Database(_connect(""), None)
        with _writing("a temporary store"):
            database.connection.execute("PRAGMA journal_mode = OFF")
            self._write_layer(database.connection, tables, uuid4().hex, n_kept)
        snapshot = copy(self)
        snapshot.layers = [*self.layers[:n_kept], Layer(database)]
        snapshot.holds_erased = self._erases(tables)
        snapshot._measure()
        return snapshot

    def needs_rewriting(self, tables: Mapping[str, Changes]) -> bool:
        """Tell whether these changes call for a new store, in which no hidden value is left.

        They do if they erase something, and once the log has outgrown the lowest layer.
        """
        if not self.layers or isinstance(self.layers[0], Format2Layer) or self._erases(tables):
            return True
        if any(table not in self.sizes for table in self.layers[0].tables):
            return True  # A temporary layer has left out tables, whose erasures are not known.
        return sum(layer.n_bytes for layer in self.layers[1:]) > self.layers[0].n_bytes

    def is_current(self) -> bool:
        """Tell whether its layers begin with the store's, and nobody has written to that since."""
        return self.path is not None and Snapshot(self.path).generation == self.generation

    def fold_log(self) -> None:
        """Delete the files of the log that were folded into others. No writer may be active."""
        assert self.path is not None
        needed = {layer.database.path for layer in self.layers}
        for file in set(self.path.parent.glob(f"{glob.escape(self.path.name)}-[0-9]*")) - needed:
            with suppress(OSError):  # as on Windows, while a reader has it open
                file.unlink()

    def _measure(self) -> None:
        tables = self.layers[-1].tables if self.layers else {}
        self.sizes: dict[str, int] = {name: table.size for name, table in tables.items()}
        if sum(self.sizes.values()) > sum(layer.n_bytes for layer in self.layers):
            raise self.layers[-1].database.damaged("it lists more records than it can hold")

    def _erases(self, tables: Mapping[str, Changes]) -> bool:
        return self.holds_erased or any(changes.erases for changes in tables.values())

    def _find(self, table: str, names: Iterable[str], has_values: bool) -> dict[str, Record]:
        wanted = {_key(name): name for name in names}
        hashes, records = dict(zip(wanted, map(crc32, wanted), strict=True)), {}
        for layer in _holding(self.layers, table):
            for record in layer.find(table, hashes, has_values=has_values):
                if hashes.pop(record[1], None) is not None:
                    records[wanted[record[1]]] = record
        return records

    def _n_unfolded(self, ratio: int) -> int:
        """Count the layers that stay when one is added, so that their number is logarithmic."""
        sizes = [layer.n_bytes for layer in self.layers]
        small = (n for n in range(1, len(sizes)) if ratio * sizes[n] <= sum(sizes[n + 1 :]))
        return next(small, len(sizes))

    def _write_layer(
        self,
        connection: sqlite3.Connection,
        tables: Mapping[str, Changes],
        generation: str,
        n_kept: int,
        below: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Write the changes, and all but the lowest ``n_kept`` layers, as one layer."""
        writer = LayerWriter(connection, generation)
        for table, changes in tables.items():
            if changes.is_cleared or not self.sizes.get(table):
                written = enumerate(changes.written)
                records = ((position, _key(name), value) for position, (name, value) in written)
                writer.add(table, records, changes.size, is_whole=True)
                continue
            # A removal shifts the later positions, so it rewrites its table.
            removed = sorted(
                record[0] for record in self._find(table, changes.removed, False).values()
            )
            folded = self.layers if removed else self.layers[n_kept:]
            is_whole = any(layer.tables[table].is_whole for layer in _holding(folded, table))
            merged = self._merged(table, changes.written, removed, folded)
            writer.add(table, merged, changes.size, is_whole=is_whole)
        writer.finish(below)

    def _merged(
        self,
        table: str,
        written: Iterable[tuple[str, bytes]],
        removed: Sequence[int],
        folded: Sequence[AnyLayer],
    ) -> Iterator[Record]:
        """Yield the written records, and those of the ``folded`` layers that are still valid."""
        outdated, end = set(removed), self.sizes[table] - len(removed)
        for chunk in _chunks(written):
            earlier = self._find(table, (name for name, _ in chunk), False)
            for name, value in chunk:
                if name in earlier and (position := earlier[name][0]) not in outdated:
                    outdated.add(position)
                    yield position - bisect_left(removed, position), _key(name), value
                else:
                    yield end, _key(name), value
                    end += 1
        for position, key, value in _scan(folded, table, range(self.sizes[table]), has_values=True):
            if position not in outdated:
                yield position - bisect_left(removed, position), key, value


def write(
    path: Path,
    tables: Mapping[str, Changes],
    generation: str,
    start: Snapshot | None = None,
    permissions: Permissions | None = None,
) -> None:
    """Change a store, all or nothing, or make a new one.

    Args:
        path: The store's path.
        tables: The changes to every table that it is to have.
        generation: A new identifier, by which readers know this version.
        start: What the changes apply to; by default, the store as it is. If the store exists, this
            must be its current snapshot, with any temporary layers.
        permissions: For the new files.
    """
    path, permissions = path.resolve(), permissions or Permissions()
    start = start or Snapshot(path if path.exists() else None)
    below: list[tuple[str, str]] = []
    if path.exists():
        for layer in start.layers[: start._n_unfolded(FOLDING_RATIO)]:
            if layer.database.path:
                below.append((layer.database.path.name.removeprefix(path.name), layer.generation))
    elif not start.needs_rewriting(tables):
        with _new_file(path, permissions) as connection:
            start.layers[0].database.copy_to(connection)
        below.append(("", start.layers[0].generation))
    file = Path(f"{path}-{_last_number(path) + 1}") if below else path
    with _new_file(file, permissions) as connection:
        start._write_layer(connection, tables, generation, len(below), below)


@contextmanager
def _new_file(path: Path, permissions: Permissions) -> Iterator[sqlite3.Connection]:
    """Open a new database, which gets its name once it is safely on disk."""
    partial = path.with_name(f"{path.name}-{uuid4().int % 10**12}.partial")
    try:
        with _writing(repr(str(path))), os.fdopen(permissions.create(partial), "wb") as file:
            with closing(_connect(_address(partial, "nolock=1"))) as connection:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("PRAGMA synchronous = OFF")
                yield connection
            permissions.apply(file.fileno())
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _writing(what: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(f"Cannot write {what}: {error}.") from error


def _open_layers(path: Path) -> list[AnyLayer]:
    """Open a store's newest layer and those that it lies on, and return them from the lowest."""
    if not (number := _last_number(path)):
        return [_open_layer(path)]
    top, layers = _open_layer(Path(f"{path}-{number}")), []
    for ending, generation in top.below:
        if not re.fullmatch(r"(-\d+)?", ending):
            raise top.database.damaged("it names a file outside the store")
        layers.append(layer := _open_layer(Path(f"{path}{ending}")))
        if layer.generation != generation:
            raise InputError(f"{layer.database} is from another save than {top.database}.")
    return [*layers, top]


def _open_layer(path: Path) -> AnyLayer:
    # Format 2 used SQLite's write-ahead log, which may hold its last save.
    has_wal, modified = Path(f"{path}-wal").exists(), path.stat().st_mtime_ns
    try:
        database = Database(_connect(_address(path, "mode=rw" if has_wal else "immutable=1")), path)
    except sqlite3.Error as error:
        path.open("rb").close()  # This raises the true cause, which SQLite does not give.
        raise OSError(f"Cannot read {str(path)!r}: {error}.") from error
    database.query("BEGIN")
    if "tables" in database.table_names():
        return Format2Layer(database, None if has_wal else modified)
    return Layer(database)


def _last_number(path: Path) -> int:
    """Return the number of the newest file of a store's log, or 0 if it has none."""
    files = path.parent.glob(f"{glob.escape(path.name)}-*")
    endings = (file.name.removeprefix(f"{path.name}-") for file in files)
    return max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def _holding(layers: Sequence[AnyLayer], table: str) -> Iterator[AnyLayer]:
    """Yield the layers that hold a table's records, from the top."""
    for layer in reversed(layers):
        yield layer
        if layer.tables[table].is_whole:
            return


def _scan(
    layers: Sequence[AnyLayer], table: str, positions: range, *, has_values: bool
) -> Iterator[Record]:
    """Yield in order the topmost record that the layers have at each of these positions."""
    if not (holding := list(_holding(layers, table))[::-1]):
        return
    mean_bytes = max(layer.tables[table].mean_bytes for layer in holding) if has_values else 0
    step = max(min(CHUNK, CHUNK_BYTES // (mean_bytes + 1)), 1)
    for start in positions[::step]:
        stop, records = min(start + step, positions.stop), {}
        for layer in holding:
            for record in layer.between(table, start, stop, has_values=has_values):
                records[record[0]] = record
        yield from sorted(records.values())


def _chunks(items: Iterable[tuple[str, bytes]]) -> Iterator[list[tuple[str, bytes]]]:
    chunk, n_bytes = [], 0
    for item in items:
        chunk.append(item)
        n_bytes += len(item[1])
        if len(chunk) == CHUNK or n_bytes > CHUNK_BYTES:
            yield chunk
            chunk, n_bytes = [], 0
    yield chunk


def _connect(address: str) -> sqlite3.Connection:
    return sqlite3.connect(address, 60, isolation_level=None, check_same_thread=False, uri=True)


def _address(path: Path, options: str) -> str:
    # SQLite takes the server of a Windows share as part of the path, and not as the URI's host.
    return f"{re.sub('^file://(?!/)', 'file:////', path.as_uri())}?{options}"


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _name(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
