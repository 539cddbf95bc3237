"""Numbers that stand for a missing value although nobody declared them, such as -999.

A number is suspected only if it is one of the usual codes. The column's other values then decide
whether it is clearly a code, may be one, or is a number like any other.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from torch_lifelong.data.parse.cells import Column, refuse
from torch_lifelong.data.parse.quantities import Usual
from torch_lifelong.notices import warn

Scope: TypeAlias = Literal["none", "negative", "large", "all"]
Verdict: TypeAlias = Literal["code", "unclear", "number"]

_NINES = {*(10**digits - 1 for digits in range(2, 11)), 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99}
_COMMON = {*_NINES, *(-size for size in _NINES), -999.25, -32767, -32768, -2_147_483_648}
# These count only if they are repeated.
_RARE = {10**digits - less for digits in range(2, 10) for less in (2, 3)}
_RARE |= {77, 88, 666, 777, 888, 7777, 8888}
_RARE |= {*(-size for size in _RARE), -1, -7, -8, -9, -200, 32767, 65535, 2_147_483_647}
SUSPECTS: dict[Scope, frozenset[float]] = {
    "none": frozenset(),
    "negative": frozenset(code for code in _COMMON if code <= -999),
    "large": frozenset(code for code in _COMMON | _RARE if abs(code) >= 999),
    "all": frozenset(_COMMON | _RARE),
}
# These are looked for among a column's values, and not only at their ends.
CERTAIN = (-999.0, -9999.0, -99_999.0)
# A table needs ENOUGH_ROWS other rows to show a code. Below FEW_ROWS, training is consulted too.
ENOUGH_ROWS, FEW_ROWS = 10, 30
FIRST_ROWS = 1000
MANY_VALUES = 10  # With fewer distinct values, gaps between them are nothing unusual.


class Known(NamedTuple):
    """What training showed of a column."""

    usual: Usual
    is_signed: bool


class _Others(NamedTuple):
    """A column's distinct values that are not suspected, in order, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray

    @property
    def is_scale(self) -> bool:
        """Whether they are a few well-used whole numbers in a row, as answers from 1 to 5 are."""
        values = self.values
        is_dense = not (values % 1).any() and np.ptp(values) < 1.5 * len(values)
        return bool(is_dense and len(values) <= 12 and np.median(self.counts) >= 3)


def suspect(value: float, scope: Scope) -> float | None:
    """Return the usual code that a number equals, allowing for single precision."""
    code = round(value, 2)
    return code if code in SUSPECTS[scope] and abs(value - code) <= _tolerance(code) else None


def is_code(values: np.ndarray, codes: tuple[float, ...]) -> np.ndarray:
    """Mark the values that are one of some codes."""
    marks = np.zeros(len(values), bool)
    for code in codes:
        marks |= np.abs(values - code) <= _tolerance(code)
    return marks


def _tolerance(code: float) -> float:
    return 1e-7 * abs(code) if code % 1 else 0.0


def has_suspects(values: np.ndarray, scope: Scope) -> bool:
    """Tell quickly whether ``find`` could find anything."""
    if scope == "none" or not len(values):
        return False
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    is_inside = any(low < code and (values == code).any() for code in CERTAIN)
    if is_inside or (low < 0 and suspect(low, scope)):
        return True
    if not (high > 0 and suspect(high, scope)):
        return False
    first = values[:FIRST_ROWS]  # A percentage that reaches 99 shows at once that this is no code.
    first = first[~np.isin(first.round(2), list(SUSPECTS[scope])) & ~np.isnan(first)]
    return not (len(first) and high - first.max() <= np.ptp(first) / 4 and high < 2 * first.max())


def find(
    column: Column, values: np.ndarray, scope: Scope, known: Known | None = None
) -> tuple[float, ...]:
    """Return the codes that clearly stand for missing values, and refuse any that only may."""
    if not has_suspects(values, scope):
        return ()
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    first, end = 0, len(distinct)
    while first < end and distinct[first] < 0 and suspect(float(distinct[first]), scope):
        first += 1
    while first < end and distinct[end - 1] > 0 and suspect(float(distinct[end - 1]), scope):
        end -= 1
    others, verdicts = _Others(distinct[first:end], counts[first:end]), {}
    for at in (*range(first), *range(end, len(distinct))):
        code = round(float(distinct[at]), 2)
        verdicts[code] = _verdict(code, int(counts[at]), others, known)
    for at in np.flatnonzero(np.isin(others.values, CERTAIN)):
        around = np.delete(others.counts, at)[max(at - 5, 0) : at + 5]
        if len(others.values) > 2 * MANY_VALUES and others.counts[at] > 5 * around.max():
            verdicts[float(others.values[at])] = "code"
    for code in (code for code, verdict in verdicts.items() if verdict == "unclear"):
        refuse(
            column.cells,
            is_code(values, (code,)),
            f"may be a code for a missing value. If so, set data.missing=[{code:.10g}] (in Python, "
            f"missing=). If it is a real number, set {_literal(column)}",
        )
    return tuple(code for code, verdict in verdicts.items() if verdict == "code")


def warn_of(column: Column, codes: tuple[float, ...]) -> None:
    """Say which codes were found in a column."""
    if codes:
        shown = " and ".join(f"{code:.10g}" for code in codes)
        warn(
            "missing_codes",
            f"Column {column.name!r} has {shown}, unlike its other values. That is read as a "
            f"missing value. To keep it as a number, set {_literal(column)}.",
            column=column.name,
        )


def _literal(column: Column) -> str:
    return f"data.missing={{{column.name}:[]}}"


def verdict_alone(code: float, known: Known) -> Verdict:
    """Judge a suspect by what training showed, as for a single record."""
    (mean, std), is_nines = known.usual, code in _COMMON
    distance = abs(code - mean) / std if std else 0.0
    if code in SUSPECTS["negative"]:
        if not known.is_signed or distance > 20:
            return "code"
        return "unclear" if distance > 8 or not std else "number"
    if code < 0:
        return "unclear" if distance > (12 if is_nines else 30) and code != -1 else "number"
    if not is_nines or code < 5 * abs(mean):
        return "number"
    if std and std < 2 * abs(mean):
        return "unclear" if distance > (30 if code < 999 or std > abs(mean) else 12) else "number"
    # A sparse or skewed column has real values that are many deviations out.
    return "unclear" if code >= 999 and distance > 100 else "number"


def _verdict(code: float, count: int, others: _Others, known: Known | None) -> Verdict:
    values, n_others = others.values, int(others.counts.sum())
    is_certain, size = code in SUSPECTS["negative"], np.abs(values).max(initial=0)
    verdict: Verdict = "number"
    if n_others >= ENOUGH_ROWS and len(values) > 1:
        verdict = _below(code, count, others) if code < 0 else _above(code, count, others)
    elif is_certain and values.min(initial=0) > code / 3:
        verdict = "code" if count + n_others >= ENOUGH_ROWS else "unclear"
    elif code >= 999 and code in _COMMON and 0 < 20 * size < code and len(values) > 1:
        verdict = "unclear"
    if known is None:
        return verdict
    mean, std = known.usual
    if std and abs(code - mean) < 2 * std and (known.is_signed or code > 0):
        return "number"
    is_apart = values.min(initial=0) > code / 3 if code < 0 else 3 * size < code
    if verdict != "code" and is_apart and (n_others < FEW_ROWS or len(values) < 2):
        alone = verdict_alone(code, known)
        return verdict if alone == "number" and n_others >= ENOUGH_ROWS else alone
    return verdict


def _above(code: float, count: int, others: _Others) -> Verdict:
    """Judge a suspect that is above all other values."""
    values, counts = others
    gap, is_repeated = code - values[-1], count >= 3
    spans = gap / np.ptp(values)
    digits = np.char.rstrip(np.char.mod("%.2f", values[-20:]), "0")
    are_prices = np.char.endswith(np.char.rstrip(digits, "."), "9").mean() > 0.5  # such as 19.99
    if are_prices or (code in _RARE and not is_repeated):
        return "number"
    if len(values) < MANY_VALUES and not others.is_scale:
        return "unclear" if code >= 999 and spans > 8 and code > 3 * values[-1] else "number"
    if spans > 2 and code > 2 * values[-1]:
        if (is_repeated and spans > 3) or (spans > 8 and (code >= 999 or others.is_scale)):
            return "code"
        return "unclear" if is_repeated or code >= 999 or spans > 8 else "number"
    is_spike = count >= max(5, 2 * counts[-5:].mean()) and len(values) >= MANY_VALUES
    return "unclear" if is_spike and spans > 0.25 and gap > np.ptp(values[-10:]) else "number"


def _below(code: float, count: int, others: _Others) -> Verdict:
    """Judge a negative suspect that is below all other values."""
    values, counts = others
    gap, is_repeated, is_signed = values[0] - code, count >= 3, values[0] < 0
    spans, is_varied = gap / np.ptp(values), len(values) >= MANY_VALUES
    is_isolated = is_varied and gap > 2 * np.ptp(values[:5])
    is_spike = is_varied and count >= max(5, 3 * counts[values != 0][:5].max())
    is_exact = bool((values % 1).any())  # Among fractions, a whole code is no accident.
    if (
        code in _COMMON
        and code < 2 * values[0]
        and spans > (2 if is_signed and not is_exact else 1)
    ):
        return "code"
    if code in SUSPECTS["negative"] and (is_spike or not is_signed):
        return "code"
    if not is_repeated or (is_signed and code == -1):
        return "number"
    if is_signed:
        if code < 2 * values[0] and (is_varied or others.is_scale) and spans > 0.5:
            return "code" if spans > 2 or code in _COMMON else "unclear"
        return "number"
    if others.is_scale and gap > 1 and (code != -1 or len(values) > 2):
        return "unclear" if code == -1 else "code"
    if is_isolated or (is_spike and (is_exact or values[0] > 10)):
        return "code"
    # Among whole numbers from 0 up, -1 may be the next value down.
    return "unclear" if is_spike and count >= max(8, 3 * counts[0]) else "number"
