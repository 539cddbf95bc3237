"""Compressed files, which are known by their endings."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from torch_lifelong.errors import InputError

_STANDARD: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
}
_ARROW = {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
STREAMS = (*_STANDARD, *_ARROW)
ENDINGS = (*STREAMS, ".zip")
UNREAD = (".7z", ".br", ".rar", ".snappy", ".sz", ".tar", ".tgz")
BLOCK = 2**20


def inner_ending(path: Path) -> str:
    """Return a file's ending in lower case, or the one before it if that is for compression."""
    return (Path(path.stem) if path.suffix.lower() in ENDINGS else path).suffix.lower()


@contextmanager
def reading(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the ending of what a file holds, and a stream of its decompressed bytes."""
    with path.open("rb") as file:
        if path.suffix.lower() != ".zip":
            with _decompressed(file, path.suffix.lower()) as stream:
                yield inner_ending(path), stream
            return
        with zipfile.ZipFile(file) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
            names = [name for name in names if not Path(name).name.startswith(".")]
            if len(names) != 1:
                raise InputError(f"it holds {len(names)} files. Unpack it, and use a glob.")
            with archive.open(names[0]) as stream:
                yield Path(names[0]).suffix.lower(), stream


@contextmanager
def writing(file: Any, path: Path) -> Iterator[Callable[[bytes], Any]]:
    """Yield a function that writes bytes to an open file, compressed as ``path`` says."""
    ending = path.suffix.lower()
    if ending == ".zip":
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(path.stem, "w", force_zip64=True) as stream,
        ):
            yield stream.write
    elif ending in _STANDARD:
        with _STANDARD[ending](file, "wb") as stream:
            yield stream.write
    elif ending in _ARROW:  # Arrow's stream would close the file. Frames may follow each other.
        yield lambda contents: file.write(pa.compress(contents, _ARROW[ending]))
    else:
        yield file.write


def estimated_size(path: Path, n_sampled: int) -> int:
    """Estimate a stream's decompressed size from the ratio in its first ``n_sampled`` bytes."""
    size, ending, n_bytes, n_used = path.stat().st_size, path.suffix.lower(), 0, 0
    with path.open("rb") as file, suppress(OSError):  # Reading the file reports any damage.
        slowed = _ShortReads(file, max(16, min(size // 1000, 4096)))
        # Python's gzip reads ahead of what it has unpacked.
        gzipped = pa.CompressedInputStream(slowed, "gzip") if ending == ".gz" else None
        with gzipped or _decompressed(slowed, ending) as stream:
            # A few bytes may unpack to megabytes, so all that have been taken in are unpacked.
            while n_bytes < n_sampled or (file.tell() == n_used and n_bytes < 64 * BLOCK):
                n_used = file.tell()
                if not (block := stream.read(2**14)):
                    return n_bytes
                n_bytes += len(block)
            return n_bytes * size // (n_used or file.tell())
    return n_bytes


def _decompressed(file: Any, ending: str) -> Any:
    if ending in _ARROW:
        return pa.CompressedInputStream(file, _ARROW[ending])
    return _STANDARD[ending](file, "rb") if ending in _STANDARD else file


class _ShortReads(io.RawIOBase):
    """Gives a few bytes at a time, so that a file's position shows how many have been used."""

    def __init__(self, file: Any, most: int) -> None:
        self._file, self._most = file, most

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        return self._file.read(self._most if size < 0 else min(size, self._most))
