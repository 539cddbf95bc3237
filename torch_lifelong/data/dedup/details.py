"""Telling apart rows that have equal values, by columns that only some rows have.

Those are an identifier and the columns that were added later. A row is the same with and without
one of them, so each has a short hash of its own, which is 0 where the cell is empty.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from torch_lifelong.data.dedup.hashing import row_hashes
from torch_lifelong.data.dedup.overlap import Hashes

LATE_SLOTS = 4  # The fourth late column and any after it share the last slot.
# An identifier is a mere row number if this share of rows have one that another row has had.
REUSED_SHARE = 0.1


def late_hashes(columns: Sequence[np.ndarray], n_rows: int) -> np.ndarray:
    """Pack a 16-bit hash of each late column, in the order of their coming, into 64 bits."""
    slots = np.zeros((n_rows, LATE_SLOTS), "<u2")
    for position, column in enumerate(columns):
        is_filled = column != "" if column.dtype == object else np.isfinite(column)
        hashes = row_hashes([column]).astype(np.uint16).clip(1)
        slots[:, min(position, LATE_SLOTS - 1)] += hashes * is_filled
    return slots.view("<u8")[:, 0]


def late_slots(packed: np.ndarray) -> np.ndarray:
    """Unpack the result of ``late_hashes`` to ``(LATE_SLOTS, n)``."""
    return np.ascontiguousarray(packed).view("<u2").reshape(-1, LATE_SLOTS).T


def identifies(new: Hashes, known: Hashes, given: np.ndarray, recorded: np.ndarray) -> bool:
    """Tell whether an identifier stays with its row, unlike a number that starts again."""
    if not (given.any() and recorded.any()):
        return False
    is_reused = pd.Series(given).isin(recorded).to_numpy() & (given != 0)
    is_own = pd.Series(new.ids ^ given).isin(known.ids ^ recorded).to_numpy()
    return bool((is_reused & ~is_own).mean() <= REUSED_SHARE)


def told_apart(
    new: Hashes, known: Hashes, given: np.ndarray, recorded: np.ndarray
) -> tuple[Hashes, Hashes]:
    """Mix one column's hashes into the ids and designs, wherever all the equal rows have one."""
    if not (given.any() and recorded.any()):
        return new, known
    details = np.concatenate([given, recorded]).astype(np.uint64)
    for field in ("ids", "designs"):
        hashes = np.concatenate([getattr(new, field), getattr(known, field)])
        is_vague = pd.Series(hashes).isin(hashes[details == 0]).to_numpy() | (hashes == 0)
        mixed = np.where(is_vague, hashes, row_hashes([hashes, details]))
        new = new._replace(**{field: mixed[: len(given)]})
        known = known._replace(**{field: mixed[len(given) :]})
    return new, known
