"""Codes that stand for a missing value, such as -999."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from torch_lifelong.data.parse.cells import Column, plain_name
from torch_lifelong.errors import require
from torch_lifelong.notices import warn

Codes: TypeAlias = Sequence[Any] | Mapping[str, Any]
_NINES = [10**digits - less for digits in range(2, 10) for less in (1, 2, 3)]
_SIZES = [*_NINES, 77, 88, 666, 777, 888, 7777, 8888, 99.9, 99.99, 999.9, 999.99, 9999.9, 999.25]
USUAL = frozenset([*_SIZES, *(-size for size in _SIZES), -1, -7, -8, -9, -200, -32768, 65535])


def plain_codes(codes: Any) -> Codes:
    """Normalise a user's missing codes to a tuple of text, or to one such tuple by column."""
    if isinstance(codes, Mapping):
        return {str(name): plain_codes(values) for name, values in codes.items()}
    listed = [codes] if np.isscalar(codes) else codes or ()
    is_valid = isinstance(listed, Sequence | set) and all(map(np.isscalar, listed))
    require(is_valid, "missing", codes, "a list of values, or lists by column")
    return tuple(map(str, listed))


def codes_of(codes: Codes, name: str) -> set[str | float]:
    """Return a column's codes: numeric ones as floats, and the others as normalised text."""
    if isinstance(codes, Mapping):
        codes = next(
            (values for key, values in codes.items() if plain_name(key) == plain_name(name)), ()
        )
    return set(map(code_of, codes))


def code_of(cell: object) -> str | float:
    """Normalise a cell, so that ``-999``, ``-999.0`` and ``"-999,00"`` compare equal."""
    with suppress(ValueError):
        digits = re.sub(r"[$€£]|,(?=\d{3}\b)", "", str(cell).replace("\u2212", "-"))
        return float(digits.replace(",", "."))
    return plain_name(cell)


def blanked(column: Column, codes: set[str | float]) -> pd.Series:
    """Return the cells, with those that are codes made empty."""
    cells = column.cells
    coded = [cell for cell in cells.dropna().unique() if code_of(cell) in codes]
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return cells.cat.remove_categories(coded)
    return cells.mask(cells.isin(coded)) if coded else cells


def warn_of_codes(name: str, values: np.ndarray) -> None:
    """Warn of common missing codes that lie far outside the rest of a column."""
    extremes = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if USUAL.isdisjoint(round(extreme, 2) for extreme in extremes):
        return
    distinct = np.unique(values[~np.isnan(values)])
    is_code = np.isin(distinct.round(2), list(USUAL))
    if len(rest := distinct[~is_code]) < 2:
        return
    low, high = rest[[0, -1]]
    is_far = (distinct < low - 2 * (high - low)) | (distinct > high + 2 * (high - low))
    is_far |= (distinct < 0) & (low >= 0) & ((distinct < -1) | (low > 0) | (len(rest) > 10))
    if len(codes := distinct[is_code & is_far]):
        shown = ",".join(f"{code:.10g}" for code in codes.round(2))
        warn(
            "possible_missing_code",
            f"Column {name!r} has {shown} among values from {low:g} to {high:g}. If that stands "
            f"for a missing value, set data.missing=[{shown}] (in Python, missing=).",
            column=name,
        )
