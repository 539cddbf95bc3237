"""A dictionary by task name that can be backed by a store, with only its changes in memory."""

import json
from collections.abc import ItemsView, Iterable, Iterator, MutableMapping, Sequence, ValuesView
from copy import copy
from typing import Any, Generic, Self, TypeVar

from torch_lifelong.utils.store import Changes, Snapshot

Value = TypeVar("Value")
CACHED_VALUES = 50_000  # The cache of values read from a store is emptied above this many values.
CACHED_BYTES = 2**26  # The cache of values read from a store is emptied above this many bytes.


class Codec(Generic[Value]):
    """Converts values to and from bytes. This base class is for values that are already bytes."""

    def encode(self, value: Any) -> bytes:
        """Convert a value to bytes."""
        return bytes(value)

    def decode(self, packed: bytes) -> Any:
        """Convert bytes back to a value."""
        return packed

    def size(self, value: Any) -> int:
        """Return what a value, encoded or not, adds to ``TaskMap.nbytes``."""
        return len(value) if isinstance(value, bytes) else 0


class Json(Codec[Any]):
    """The codec for plain values, such as lists of numbers."""

    def encode(self, value: Any) -> bytes:
        """Write a value as JSON."""
        return json.dumps(value).encode()

    def decode(self, packed: bytes) -> Any:
        """Parse the JSON."""
        return json.loads(packed)


class TaskMap(MutableMapping[str, Value]):
    """A mapping in insertion order. Replace a value to change it; never modify it in place.

    A value may be given already encoded, and is then decoded only when it is read.

    Attributes:
        snapshot: The store that backs the mapping, if any.
        nbytes: The size in bytes of the values that are not yet in that store.
        erases: Whether data were taken out that must not stay in that store's files.
    """

    def __init__(
        self, codec: Codec[Value], items: Iterable[tuple[str, Value | bytes]] = ()
    ) -> None:
        self.codec = codec
        self.attach(None)
        self.put(items)

    def attach(self, snapshot: Snapshot | None, table: str = "") -> None:
        """Discard the contents, and hold what a table of the store holds, or nothing."""
        self.snapshot, self._table = snapshot, table
        self.nbytes = self._cached_bytes = 0
        self.erases = False
        self._changed: dict[str, Any] = {}  # the values set since, encoded or not
        self._added: list[str] = []  # the changed names that follow the store's names in order
        self._removed: set[str] = set()  # the store's names that were deleted since
        self._cache: dict[str, Any] = {}  # values read from the store; None for a missing name

    def changes(self, since: Snapshot | None, table: str) -> Changes:
        """Return the changes that make a table of the store ``since`` equal to this mapping."""
        if self.snapshot is None or since is not self.snapshot or table != self._table:
            erases = since is not None and since.sizes.get(table, 0) > 0
            return Changes(True, (), self._encoded(self.raw_items()), len(self), erases)
        written = self._encoded(self._changed.items())
        return Changes(False, self._removed, written, len(self), self.erases)

    @property
    def names(self) -> list[str]:
        """All names in order. With a store, this is a lazy view that behaves like a list."""
        return self._added if self.snapshot is None else Names(self)  # type: ignore[return-value]

    def between(self, start: int, stop: int) -> list[str]:
        """Return the names at the positions from ``start`` up to ``stop``."""
        if self.snapshot is None or self._removed:
            return (list(self) if self._removed else self._added)[start:stop]
        n_stored = self.snapshot.sizes[self._table]
        stored = self.snapshot.names(self._table, start, stop) if start < n_stored else []
        return stored + self._added[max(start - n_stored, 0) : max(stop - n_stored, 0)]

    def lookup(self, names: Sequence[Any]) -> list[Any]:
        """Return each name's value, which may be encoded, or ``None``. The store is read once."""
        changed = self._changed
        if self.snapshot is None:
            return list(map(changed.get, names))
        if len(self._cache) > CACHED_VALUES or self._cached_bytes > CACHED_BYTES:
            self._cache, self._cached_bytes = {}, 0
        cache = self._cache
        if uncached := [name for name in names if name not in changed and name not in cache]:
            wanted = [name for name in uncached if name is not None and name not in self._removed]
            stored = self.snapshot.get(self._table, wanted)
            cache.update(dict.fromkeys(uncached) | stored)
            self._cached_bytes += sum(map(len, stored.values()))
        return [changed[name] if name in changed else cache[name] for name in names]

    def put(self, items: Iterable[tuple[str, Value | bytes]]) -> None:
        """Set many values at once."""
        new, size = dict(items), self.codec.size
        names = list(new)
        self._added += [n for n, old in zip(names, self.lookup(names), strict=True) if old is None]
        replaced = [self._changed[name] for name in names if name in self._changed]
        self.nbytes += sum(map(size, new.values())) - sum(map(size, replaced))
        self._changed.update(new)

    def part(self, names: Sequence[str]) -> Self:
        """Return an in-memory copy with only these names. Unknown names are skipped."""
        pairs = zip(names, self.lookup(names), strict=True)
        part = object.__new__(type(self))
        vars(part).update(vars(self))  # This keeps the attributes of a subclass.
        part.attach(None)
        part.put(pair for pair in pairs if pair[1] is not None)
        return part

    def raw_items(self) -> Iterator[tuple[str, Any]]:
        """Iterate over the names and values in order, without decoding any value."""
        for name, packed in self.snapshot.items(self._table) if self.snapshot else ():
            if name not in self._removed:
                yield name, self._changed.get(name, self._cache.get(name) or packed)
        yield from ((name, self._changed[name]) for name in self._added)

    def items(self) -> ItemsView[str, Value]:
        """Return a view that decodes each value as it goes, and caches none of them."""
        return _Items(self)

    def values(self) -> ValuesView[Value]:
        """Return a view that decodes each value as it goes, and caches none of them."""
        return _Values(self)

    def recode(self, codec: Codec[Value]) -> None:
        """Switch codec, as for another device. Values in memory are decoded again when read."""
        self._changed = dict(self._encoded(self._changed.items()))
        self.codec, self._cache = codec, {}

    def __getitem__(self, name: str) -> Value:
        (value,) = self.lookup([name]) if self.snapshot else (self._changed.get(name),)
        if value is None:
            raise KeyError(name)
        if isinstance(value, bytes):
            holder = self._changed if name in self._changed else self._cache
            value = holder[name] = self.codec.decode(value)
        return value

    def __setitem__(self, name: str, value: Value) -> None:
        if (old := self._changed.get(name)) is not None:
            self.nbytes -= self.codec.size(old)
        elif name not in self:
            self._added.append(name)
        self.nbytes += self.codec.size(value)
        self._changed[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self.nbytes -= self.codec.size(self._changed.pop(name, b""))
        if name in self._added:
            self._added.remove(name)
        else:
            self._removed.add(name)
            self._cache.pop(name, None)

    def __contains__(self, name: Any) -> bool:
        if self.snapshot is None or not isinstance(name, str):
            return name in self._changed
        return self.lookup([name])[0] is not None

    def __iter__(self) -> Iterator[str]:
        stored = self.snapshot.names(self._table) if self.snapshot else ()
        return iter([name for name in stored if name not in self._removed] + self._added)

    def __len__(self) -> int:
        n_stored = self.snapshot.sizes[self._table] if self.snapshot else 0
        return n_stored - len(self._removed) + len(self._added)

    def __copy__(self) -> Self:
        task_map = object.__new__(type(self))
        vars(task_map).update(vars(self), _cache={})
        for key in ("_changed", "_added", "_removed"):
            vars(task_map)[key] = copy(vars(self)[key])
        return task_map

    def __deepcopy__(self, memo: Any) -> Self:
        return copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskMap, (self.codec, list(self._encoded(self.raw_items())))

    def _encoded(self, items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, bytes]]:
        encode = self.codec.encode
        return ((name, v if isinstance(v, bytes) else encode(v)) for name, v in items)


class _Items(ItemsView[str, Any]):
    _mapping: TaskMap[Any]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        decode = self._mapping.codec.decode
        for name, value in self._mapping.raw_items():
            yield name, decode(value) if isinstance(value, bytes) else value


class _Values(ValuesView[Any]):
    _mapping: TaskMap[Any]

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


class Names(Sequence[str]):
    """A read-only list of a ``TaskMap``'s names, which reads from the store only those needed."""

    def __init__(self, task_map: TaskMap[Any]) -> None:
        self._task_map = task_map

    def __len__(self) -> int:
        return len(self._task_map)

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return self._task_map.between(positions, positions + 1)[0]
        if positions.step != 1:
            return list(self)[index]
        return self._task_map.between(positions.start, positions.stop)

    def __iter__(self) -> Iterator[str]:
        return iter(self._task_map)

    def __contains__(self, name: object) -> bool:
        return name in self._task_map

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Names) and list(self) == list(other)

    def __add__(self, other: Iterable[str]) -> list[str]:
        return [*self, *other]

    def __radd__(self, other: Iterable[str]) -> list[str]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))
