"""Hashing rows and matching hashes. Saved models hold these hashes, so the formula is fixed."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

# The constants of the SplitMix64 mixing function: its increment, and each round's shift and factor.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)


def row_hashes(columns: Sequence[np.ndarray], start: np.ndarray | None = None) -> np.ndarray:
    """Return a 64-bit hash of each row. The columns hold floats, objects or other hashes.

    ``start`` holds the hashes of any columns that come before these.
    """
    hashes = np.zeros(len(columns[0]), np.uint64) if start is None else start.copy()
    for column in map(_bits, columns):
        hashes ^= column
        hashes += _STEP
        for shift, factor in _ROUNDS:
            hashes ^= hashes >> shift
            hashes *= factor
        hashes ^= hashes >> np.uint64(31)
    return hashes


def _bits(column: np.ndarray) -> np.ndarray:
    if column.dtype == np.uint64:
        return column
    if column.dtype != object:
        with np.errstate(over="ignore"):  # float32, as file formats differ in the last digits
            return (column + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)
    codes, distinct = pd.factorize(column)
    return _digests(distinct)[codes]


def _digests(values: Iterable[object]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(ascii(value).encode()).digest()[:8] for value in values)
    return np.frombuffer(digests, "<u8")


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """Hash distinct names. This equals ``row_hashes([names])``, but is faster."""
    return row_hashes([_digests(names)])


def occurrences(hashes: np.ndarray) -> np.ndarray:
    """Count, for each hash, the equal hashes that come before it."""
    return pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy()


def counts_in(hashes: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Count how often each hash occurs in ``pool``."""
    pool = np.sort(pool)
    return np.searchsorted(pool, hashes, "right") - np.searchsorted(pool, hashes)


def matched(hashes: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Mark the hashes that are in ``pool``, using each entry of the pool for one match at most."""
    marks = pd.Series(hashes).isin(pool).to_numpy(copy=True)
    marks[marks] = occurrences(hashes[marks]) < counts_in(hashes[marks], pool)
    return marks
