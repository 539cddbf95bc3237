"""The codes that a user declares to stand for a missing value."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from torch_lifelong.data.parse.cells import Column, plain_name
from torch_lifelong.errors import require

Codes: TypeAlias = Sequence[Any] | Mapping[str, Any]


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


def declared_in_full(codes: Codes) -> tuple[str, ...]:
    """Return the plain names of the columns with a list of their own, where none is guessed."""
    return tuple(map(plain_name, codes)) if isinstance(codes, Mapping) else ()
