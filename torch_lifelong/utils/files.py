"""Writing files atomically, reading them without running code, and temporary folders."""

import glob
import os
import pickle
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import torch
from filelock import FileLock

from torch_lifelong.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces ``path`` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:12]}.partial")
    try:
        with partial.open("wb") as file:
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
    with FileLock(path.resolve().with_name(f".{path.name}.lock"), is_singleton=True):
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 12}.partial"):
            leftover.unlink()
        yield


class Scratch:
    """A private folder in ``TMPDIR``, which is deleted when this object is garbage-collected."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="lifelong-"))
        weakref.finalize(self, _remove, self.path, os.getpid())


class Spill:
    """Lists of values by key, kept on disk in a temporary folder."""

    def __init__(self) -> None:
        self._folder = Scratch()

    def add(self, key: int, value: Any) -> None:
        """Append a value to the list of a key."""
        with (self._folder.path / str(key)).open("ab") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def take(self, key: int) -> Iterator[Any]:
        """Yield the values of a key's list, and then delete the list."""
        if (path := self._folder.path / str(key)).exists():
            with path.open("rb") as file:
                while file.peek(1):
                    yield pickle.load(file)
            path.unlink()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not delete its parent's folder
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with replacing(path) as file:
        file.write(text.encode())


def read_tensors(path: Path) -> Any:
    """Read a file of tensors and plain values onto the CPU."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        OSError,
        EOFError,
        ValueError,
        LookupError,
    ) as error:
        raise InputError(
            f"{str(path)!r} is damaged, or was not written by torch_lifelong."
        ) from error
