"""Reading the store of a model of format 2: one SQLite file that its writers changed in place.

Only its values have checksums. It is never written to, as the model's next save makes a new store.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

from torch_lifelong.errors import InputError
from torch_lifelong.utils.store_layer import CHUNK, Database, Record, Table


class Format2Layer:
    """Presents such a file as a store's only layer, with the attributes and methods of ``Layer``.

    Args:
        database: The file.
        modified: Its time of modification, if no lock keeps an earlier version from changing it.
    """

    def __init__(self, database: Database, modified: int | None) -> None:
        self.database, self.n_bytes, self._modified = database, database.n_bytes(), modified
        rows = database.query("SELECT name, size, generation FROM tables")
        self.generation: str = rows[0][2] if rows else ""
        self.below: list[tuple[str, str]] = []
        self.tables = {
            name: Table(0, size, True, self.n_bytes // max(size, 1)) for name, size, _ in rows
        }
        self._rowids: dict[str, Sequence[int]] = {}

    def find(self, table: str, names: Iterable[bytes], *, has_values: bool) -> Iterator[Record]:
        """Yield the records of these names."""
        names = list(names)
        for start in range(0, len(names), CHUNK):
            chunk = names[start : start + CHUNK]
            yield from self._read(
                table, f"name IN ({','.join('?' * len(chunk))})", chunk, has_values
            )

    def between(self, table: str, start: int, stop: int, *, has_values: bool) -> list[Record]:
        """Return the records at consecutive positions."""
        if not (rowids := self._rowids_of(table)[start:stop]):
            return []
        records = self._read(table, "rowid BETWEEN ? AND ?", (rowids[0], rowids[-1]), has_values)
        if len(records) != len(rowids):
            raise self.database.damaged("a record is missing")
        return records

    def _rowids_of(self, table: str) -> Sequence[int]:
        if table not in self._rowids:
            ((last,),) = self._query(f'SELECT max(rowid) FROM "{table}"')
            if last == self.tables[table].size:  # No name was ever removed.
                self._rowids[table] = range(1, last + 1)
            else:
                rows = self._query(f'SELECT rowid FROM "{table}" ORDER BY rowid')
                self._rowids[table] = [rowid for (rowid,) in rows]
        return self._rowids[table]

    def _read(
        self, table: str, where: str, arguments: Sequence[Any], has_values: bool
    ) -> list[Record]:
        columns = "value, checksum" if has_values else "x'', 0"
        rows = self._query(f'SELECT rowid, name, {columns} FROM "{table}" WHERE {where}', arguments)
        for _, name, value, checksum in rows:
            if not (type(name) is type(value) is bytes and crc32(value) == checksum):
                raise self.database.damaged()
        rowids = self._rowids_of(table)
        return [(bisect_left(rowids, rowid), name, value) for rowid, name, value, _ in rows]

    def _query(self, query: str, arguments: Sequence[Any] = ()) -> list[Any]:
        try:
            return self.database.query(query, arguments)
        finally:
            path = self.database.path
            with suppress(FileNotFoundError):  # A deleted file can no longer change.
                if path and self._modified not in (None, path.stat().st_mtime_ns):
                    raise InputError(f"{self.database} has been updated. Load the model again.")
