"""The steps of an ordinal target, which a learner fits as numbers, and the way back to them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.core.task import Label
from torch_lifelong.data.parse.cells import Column, plain_name, refuse
from torch_lifelong.errors import InputError, listing, require

MOST_STEPS = 1_000
# An interval of this coverage holds the steps on both sides of the mean. A lower coverage would be
# far exceeded by that, so its interval need only hold the nearest step.
HOLDS_MEAN_FROM = 0.9
HOW_TO_ORDER = "data.levels=[low,middle,high] (in Python, levels= or an ordered categorical)"


@dataclass(frozen=True)
class Scale:
    """An ordinal target's steps.

    Attributes:
        steps: Rising numbers: the ratings themselves, or the positions of the labels. Those count
            from 1, and a later label goes between or beside them, so that learned rows stay true.
        labels: The name of each step, unless the ratings are numbers.
        is_declared: Whether the user gave the steps. Otherwise they are what the rows have shown.
    """

    steps: tuple[float, ...]
    labels: tuple[Label, ...] = ()
    is_declared: bool = False

    @classmethod
    def of(cls, levels: Sequence[Label]) -> "Scale":
        """Return the scale that has these levels, from the lowest to the highest."""
        if _are_ratings(levels):
            return cls(tuple(sorted(map(float, levels))), (), True)
        return cls(tuple(map(float, range(1, len(levels) + 1))), tuple(levels), True)

    @property
    def levels(self) -> tuple[Label, ...]:
        """The steps as the user writes them."""
        return self.labels or tuple(int(step) if step % 1 == 0 else step for step in self.steps)

    @property
    def spacing(self) -> float:
        """The mean distance between neighbouring steps."""
        return (self.steps[-1] - self.steps[0]) / max(len(self.steps) - 1, 1)

    def __str__(self) -> str:
        return f"{len(self.steps):,} levels from {self.levels[0]!r} to {self.levels[-1]!r}"

    def read(self, column: Column) -> pd.Series:
        """Return the position of each cell's label, and refuse any other label."""
        positions = {text: self._position(text) for text in column.text.unique()}
        values = column.text.astype(object).map(positions).astype(float)
        self.refuse_others(column, values.isna().to_numpy())
        return values

    def refuse_others(self, column: Column, is_other: np.ndarray) -> None:
        """Refuse the marked cells, which are not on the scale."""
        problem = (
            f"is not one of the levels {listing(self.levels, 12)}. If it is a new level, list all "
            f"the levels in order, as in {HOW_TO_ORDER}. If it stands for a missing value, list it "
            "in data.missing"
        )
        refuse(column.cells, is_other, problem)

    def has(self, values: np.ndarray) -> np.ndarray:
        """Mark the numbers that are steps, but for rounding errors."""
        return np.abs(self._array[self.nearest(values)] - values) <= 1e-6 * self.spacing

    def with_numbers(self, values: np.ndarray, name: str) -> "Scale":
        """Add the ratings that a table shows for the first time."""
        values = np.unique(values).astype(float)
        new = values[~self.has(values)] if self.steps else values
        steps = sorted({*self.steps, *new.tolist()})
        if len(steps) > MOST_STEPS:
            raise InputError(
                f"Target {name!r} has {len(steps):,} different values, which are too many for a "
                "rating scale. Train with data.kind=regression."
            )
        return replace(self, steps=tuple(steps))

    def can_become(self, levels: Sequence[Label]) -> bool:
        """Tell whether these levels include all of its own, in the same order."""
        if not self.labels:
            return _are_ratings(levels) and bool(Scale.of(levels).has(self._array).all())
        positions = map(self._position, map(str, levels))
        return tuple(position for position in positions if not math.isnan(position)) == self.steps

    def with_levels(self, levels: Sequence[Label]) -> "Scale":
        """Add the new ones of these levels, each in its place."""
        if not self.can_become(levels):
            raise InputError(
                f"The levels {listing(levels, 12)} must include all those that the model has, in "
                f"the same order: {listing(self.levels, 12)}."
            )
        if not self.labels:
            return Scale.of(levels)
        places = np.arange(len(levels))
        known = places[[not math.isnan(self._position(str(level))) for level in levels]]
        beyond = places - places.clip(known[0], known[-1])
        steps = np.interp(places, known, self.steps) + beyond
        return Scale(tuple(steps.tolist()), tuple(levels), True)

    def without(self, gone: Collection[Any]) -> "Scale":
        """Take out steps that no learned row shows any longer."""
        return replace(self, steps=tuple(step for step in self.steps if step not in gone))

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """Return the index of the step that is nearest to each number."""
        return self._middles.searchsorted(values)

    def bounded(self, values: np.ndarray, coverages: Sequence[float]) -> np.ndarray:
        """Bring predictions ``(n, columns)``, laid out as by ``Asked.columns``, onto the scale.

        The mean is only clipped, and a quantile goes to the nearest step. An interval's ends go
        inward, since it then covers the same ratings as before.
        """
        steps = self._array
        bounded = steps[self.nearest(values)]
        rounded = bounded[:, 0].copy()
        means = bounded[:, 0] = values[:, 0].clip(steps[0], steps[-1])
        for index, coverage in enumerate(coverages):
            lower, upper = 1 + 2 * index, 2 + 2 * index
            if coverage >= HOLDS_MEAN_FROM:
                below = steps[steps.searchsorted(means, "right") - 1]
                above = steps[steps.searchsorted(means)]
            else:
                below = above = rounded
            bounded[:, lower] = steps[steps.searchsorted(np.minimum(values[:, lower], below))]
            ends = np.maximum(values[:, upper], above)
            bounded[:, upper] = steps[steps.searchsorted(ends, "right") - 1]
        return bounded

    def named(self, predictions: pd.DataFrame) -> pd.DataFrame:
        """Turn positions into labels, and keep the predicted one as ``position``."""
        if not self.labels:
            return predictions
        dtype, named = pd.CategoricalDtype(self.labels, ordered=True), {}
        for heading, column in predictions.items():
            codes = np.where(column.isna(), -1, self.nearest(column.to_numpy(float)))
            named[heading] = pd.Categorical.from_codes(codes, dtype=dtype)
        return pd.DataFrame(named, predictions.index).assign(position=predictions["prediction"])

    @cached_property
    def _array(self) -> np.ndarray:
        return np.array(self.steps, float)

    @cached_property
    def _middles(self) -> np.ndarray:
        return (self._array[:-1] + self._array[1:]) / 2

    def _position(self, text: str) -> float:
        """Return the step of that label, or of the only one spelt alike; otherwise NaN."""
        spelt = dict(zip(map(str, self.labels), self.steps, strict=True))
        alike = [step for label, step in spelt.items() if _bare(label) == _bare(text)]
        return spelt.get(text, alike[0] if len(alike) == 1 else math.nan)


def checked_levels(levels: Any) -> tuple[Label, ...]:
    """Return the levels that a user has listed as plain values, or none for ``None``."""
    if levels is None:
        return ()
    is_list = pd.api.types.is_list_like(levels, allow_sets=False) and not isinstance(levels, dict)
    require(is_list, "levels", levels, "a list, from the lowest level to the highest")
    given = [level.item() if isinstance(level, np.generic) else level for level in levels]
    are_numbers = all(isinstance(level, Real) for level in given)
    plain = tuple(given if are_numbers else map(str, given))
    is_valid = len(set(plain)) == len(plain) != 1 and not any(map(pd.isna, given))
    require(is_valid, "levels", levels, "two or more different values, none of them empty")
    return plain


def ordered_levels(column: Column) -> tuple[Label, ...]:
    """Return the levels of an ordered categorical, or none for any other column."""
    dtype = column.cells.dtype
    is_ordered = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    return checked_levels(dtype.categories) if is_ordered and len(dtype.categories) > 1 else ()


def _are_ratings(levels: Sequence[Any]) -> bool:
    """Tell whether levels are numbers that rise or fall throughout, and so are their own steps."""
    if not all(isinstance(level, Real) and not isinstance(level, bool) for level in levels):
        return False
    return sorted(levels) in (list(levels), list(levels)[::-1])


def _bare(text: str) -> str:
    return plain_name(text).removesuffix(".0")
