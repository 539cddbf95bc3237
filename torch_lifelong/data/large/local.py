"""Rows in any order, regrouped on disk into pieces that each hold whole tasks."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from torch_lifelong.data.groups import Groups
from torch_lifelong.data.io.join import joined
from torch_lifelong.data.io.sizes import CELL_BYTES
from torch_lifelong.data.large.chunks import Files
from torch_lifelong.data.parse.cells import Column
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.data.table import source_of, with_source
from torch_lifelong.utils.files import Spill

# A file's name, and some of its rows.
Chunk: TypeAlias = tuple[str, pd.DataFrame]
Hasher: TypeAlias = Callable[[pd.DataFrame], np.ndarray]
# The usual number of cells in a piece, and in the sample that the encoding is fitted to.
PIECE_CELLS, SAMPLE_CELLS = 2**22, 2**20
# A task is kept whole up to the size of WHOLE_TASK pieces. An overfull bucket is split into FAN.
WHOLE_TASK, FAN = 8, 4
# Dates with a day above 12, which show that the day comes first, or second.
_UNAMBIGUOUS_DATES = (
    r"\s*(?:1[3-9]|[23]\d)[-/.]\d\d?[-/.]",
    r"\s*\d\d?[-/.](?:1[3-9]|[23]\d)[-/.]",
)
# The sample includes every value of a column that has at most this many distinct values.
MOST_LEVELS = 200


class Piece(NamedTuple):
    """Whole tasks, or the next rows of a single task that is too large for memory."""

    rows: pd.DataFrame
    is_whole: bool


class Sampler:
    """Draws a share of the rows, and the first row with each value of a column that has few.

    It also draws a date that shows the order of day and month.
    """

    def __init__(self, share: float) -> None:
        self.share, self._random = share, np.random.default_rng(0)
        self._seen: dict[Hashable, pd.Index | None] = {}

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of a chunk that join the sample."""
        chosen = self._random.random(len(frame)) < self.share
        chosen[:1] = True
        for name, cells in frame.items():
            if cells.dtype.kind == "O" and looks_like_dates(column := Column(cells), 200):
                for pattern in _UNAMBIGUOUS_DATES:
                    chosen[np.flatnonzero(column.text.str.match(pattern))[:1]] = True
            if (seen := self._seen.setdefault(name, pd.Index([], object))) is None:
                continue
            try:
                has_few = cells.head(2 * MOST_LEVELS).nunique() <= MOST_LEVELS
                first = np.flatnonzero(~cells.duplicated()) if has_few else None
            except TypeError:  # The cells cannot be hashed, as when they hold arrays.
                first = None
            if first is None or len(first) > MOST_LEVELS:
                self._seen[name] = None
                continue
            values = pd.Index(cells.iloc[first].astype(str), object)
            chosen[first[~values.isin(seen)]] = True
            self._seen[name] = seen.append(values).unique() if len(seen) <= MOST_LEVELS else None
        return frame[chosen]


class Pieces:
    """Spreads a table over buckets on disk by task, and yields them once. Rows keep their order.

    Args:
        chunks: The table.
        n_bytes: About its size.
        hasher: Gives a hash of each row's task.
        files: Where the chunks come from, if from files.

    Attributes:
        sample: Rows from all over the table.
    """

    def __init__(
        self,
        chunks: Iterable[Chunk],
        n_bytes: int,
        hasher: Hasher,
        files: Files | None = None,
    ) -> None:
        self._hasher, self._files = hasher, files
        self._spill = Spill()
        self.n_rows = 0
        self._n_buckets = max(math.ceil(n_bytes / CELL_BYTES / PIECE_CELLS), 1)
        self._last_bucket = self._n_buckets
        self._cells = Counter[int]()
        # By bucket, the least and greatest hash of each chunk. One value means that it is one task.
        self._extremes: dict[int, set[int]] = {}
        sampler, drawn = Sampler(CELL_BYTES * SAMPLE_CELLS / max(n_bytes, 1)), []
        for file, chunk in chunks:
            self.n_rows += len(chunk)
            drawn.append((file, sampler(chunk)))
            self._deal((file, chunk), 0, self._n_buckets, 1)
        self.sample = self._joined(drawn)

    def __iter__(self) -> Iterator[Piece]:
        for bucket in range(self._n_buckets):
            yield from self._emptied(bucket, self._n_buckets)

    def _deal(self, chunk: Chunk, first: int, n_buckets: int, stride: int) -> None:
        hashes = self._hasher(chunk[1])
        for key, rows in Groups.of(pd.Series(hashes // stride % n_buckets)).rows().items():
            self._spill.add(bucket := first + int(key), (chunk[0], chunk[1].take(rows)))
            self._cells[bucket] += len(rows) * chunk[1].shape[1]
            self._extremes.setdefault(bucket, set()).update(
                (hashes[rows].min(), hashes[rows].max())
            )

    def _emptied(self, bucket: int, stride: int) -> Iterator[Piece]:
        """Yield a bucket's rows. One that is too large is split further, until it is one task."""
        chunks, n_cells = self._spill.take(bucket), self._cells[bucket]
        if n_cells > 2 * PIECE_CELLS and len(self._extremes[bucket]) > 1:
            first = self._last_bucket = self._last_bucket + FAN
            for chunk in chunks:
                self._deal(chunk, first, FAN, stride)
            for smaller in range(first, first + FAN):
                yield from self._emptied(smaller, stride * FAN)
        elif n_cells > WHOLE_TASK * PIECE_CELLS:
            held: list[Chunk] = []
            for chunk in chunks:
                held.append(chunk)
                if sum(rows.size for _, rows in held) >= PIECE_CELLS:
                    yield Piece(self._joined(held), is_whole=False)
                    held = []
            if held:
                yield Piece(self._joined(held), is_whole=False)
        elif n_cells:
            yield Piece(self._joined(list(chunks)), is_whole=True)

    def _joined(self, chunks: list[Chunk]) -> pd.DataFrame:
        parts: dict[str, list[pd.DataFrame]] = {}
        for file, chunk in chunks:
            parts.setdefault(file, []).append(chunk)
        tables = {
            file: with_source(pd.concat(rows), source_of(rows[0])) for file, rows in parts.items()
        }
        if self._files and len(self._files.paths) > 1:
            return joined(tables, list(self._files.expect))
        return tables[chunks[0][0]]


def cuts(groups: Groups, most_rows: int) -> Iterator[np.ndarray]:
    """Yield the positions of parts that each hold whole tasks, as far as those are small enough."""
    start, ends = 0, groups.sizes.cumsum()
    while start < len(groups.codes):
        fitting = ends[(ends > start) & (ends <= start + most_rows)]
        stop = fitting[-1] if len(fitting) else start + most_rows
        yield np.sort(groups.order[start:stop])
        start = stop
