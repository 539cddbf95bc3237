"""Writing files atomically, reading them without running code, and temporary files."""

import glob
import os
import pickle
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import torch
from filelock import FileLock

from torch_lifelong.errors import InputError
from torch_lifelong.utils.permissions import Permissions


@contextmanager
def replacing(path: Path, permissions: Permissions | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces ``path`` once it is safely on disk.

    By default it has the permissions of the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:12]}.partial")
    try:
        given = permissions or Permissions.of(path) or Permissions()
        with open(partial, "wb", opener=lambda *_: given.create(partial)) as file:
            given.apply(file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch raises an error of its own while closing its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"Cannot write {str(path)!r}: {cause.strerror or cause}.") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Lock a file against other writers, and delete the partial files of any that were killed.

    The lock is re-entrant within a thread.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.resolve().with_name(f".{path.name}.lock")
    if permissions := Permissions.of(path):  # Whoever may write the file must be able to lock it.
        with suppress(FileExistsError), os.fdopen(permissions.create(lock), "wb") as file:
            permissions._replace(mode=permissions.mode | 0o600).apply(file.fileno())
    with FileLock(lock, is_singleton=True):
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 12}.partial"):
            leftover.unlink()
        yield


class Spill:
    """Lists of values by key, kept in a temporary file.

    The file has no name, so the system frees it however the process ends.
    """

    def __init__(self) -> None:
        # It is not buffered, as a forked child that closed a buffer would move the shared offset.
        self._file = tempfile.TemporaryFile(buffering=0, prefix="lifelong-")  # noqa: SIM115
        self._offsets: dict[int, list[int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, key: int, value: Any) -> None:
        """Append a value to the list of a key."""
        self._offsets.setdefault(key, []).append(self._file.seek(0, os.SEEK_END))
        with open(self._file.fileno(), "wb", closefd=False) as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def take(self, key: int) -> Iterator[Any]:
        """Yield the values of a key's list, and drop the list."""
        for offset in self._offsets.pop(key, ()):
            self._file.seek(offset)
            with open(self._file.fileno(), "rb", closefd=False) as file:
                value = pickle.load(file)
            yield value


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with replacing(path) as file:
        file.write(text.encode())


def read_tensors(path: Path, check: Callable[[zipfile.ZipFile, int], None] | None = None) -> Any:
    """Read a file of tensors and plain values onto the CPU.

    ``check`` first gets the file's archive and its size, and may refuse it.
    """
    foreign = f"{str(path)!r} was not written by torch_lifelong"
    with path.open("rb") as file:  # It is opened once, as a writer may replace it at any time.
        try:
            with zipfile.ZipFile(file) as archive:
                if check:
                    check(archive, os.fstat(file.fileno()).st_size)
                if archive.testzip():  # Torch writes checksums, but does not check them.
                    raise zipfile.BadZipFile("Bad CRC")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error) as error:
            if "CRC" in str(error):
                raise InputError(f"{str(path)!r} is damaged: a checksum does not match.") from error
            if file.seek(0) == 0 and file.read(2) == b"PK":
                raise InputError(f"{str(path)!r} is cut short or damaged: {error}.") from error
            raise InputError(f"{foreign}: it is not a zip archive, as torch writes.") from error
        except (
            pickle.UnpicklingError,
            struct.error,
            RuntimeError,
            OSError,
            EOFError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
        ) as error:
            raise InputError(
                f"{foreign}: it cannot be read as tensors and plain values."
            ) from error
