"""What each task's own rows have shown of the columns of numbers: any value, a unit or a code.

Forgetting removes a mean, a currency or a code that no other task has shown, and one task's export
leaves out the mean of a column that only a few others fill.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from torch_lifelong.core.capabilities import DropsRows, Recodes
from torch_lifelong.data.dedup.hashing import name_hashes
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.parse import quantities, sentinels
from torch_lifelong.data.table import Table
from torch_lifelong.model.shown import ABSENT, COMMON_TASKS, ShownValues

# A column's name, or None for the target, and a code or one of the next two.
Trait = tuple[str | None, str | float]
HAS_UNIT, IS_EMPTY = "unit", "empty"


@dataclass(frozen=True)
class Traits:
    """Records and finds each task's traits. Their hashes are kept beside those of its values."""

    shown: ShownValues

    def record(self, rows: Table) -> None:
        """Record the traits of rows that have been learned."""
        by_task: dict[str, bytes] = {}
        for trait, marks in self._in_table(rows) if self.shown.seen.has_values else ():
            packed = _hashes([trait]).tobytes()
            for name in (rows.groups.names[code] for code in pd.unique(rows.groups.codes[marks])):
                by_task[name] = by_task.get(name, b"") + packed
        self.shown.seen.add_values(by_task)

    def of_any(self, names: Iterable[str]) -> set[Trait]:
        """Return the encoding's units and codes that any of these tasks has shown."""
        encoder = self.shown.encoder
        traits: list[Trait] = [(f.name, code) for f in self._numbers for code in f.codes]
        traits += [(feature.name, HAS_UNIT) for feature in self._numbers if feature.unit]
        traits += [(None, HAS_UNIT)] if encoder.target.unit else []
        recorded = b"".join(
            filter(None, self.shown.seen.values.lookup(list(names) if traits else []))
        )
        marks = np.isin(_hashes(traits), np.frombuffer(recorded, "<u8"))
        return {trait for trait, is_shown in zip(traits, marks, strict=True) if is_shown}

    def empty_in(self, name: str) -> np.ndarray:
        """Mark, among the learner's features, the numbers of which a task has had no value."""
        learner, marks = self.shown.learner, np.zeros(self.shown.learner.n_features, bool)
        if self.shown.is_fixed or not self._numbers:
            return marks
        at, blanks, is_late, is_certain, hashes = self._layout
        is_noted = np.isin(hashes, np.frombuffer(self.shown.seen.values.get(name, b""), "<u8"))
        if self.shown.is_in_rows:
            assert isinstance(learner, DropsRows)
            x = learner.rows_of(name).x.numpy(force=True)
            marks[at] = (x[:, at] == blanks).all(0) & (is_certain | is_late)
        elif isinstance(learner, Recodes):
            _, mean, variance = (part.numpy(force=True) for part in learner.moments_of(name))
            is_blank = (mean[at] - blanks) ** 2 + variance[at] < ABSENT * (1 + blanks**2)
            is_noted |= is_late & (mean[at + is_late] > 1 - 1e-6)  # its indicator for being empty
            marks[at] = is_blank & (is_certain | is_noted)
        else:
            marks[at] = is_noted
        return marks

    def for_export(self, name: str) -> tuple[TableEncoder, list[str]]:
        """Return an encoding without the columns that only a few others fill, and their names."""
        encoder, is_hidden = self.shown.encoder, self.empty_in(name)
        counts = np.zeros(len(is_hidden), int)
        for other in self.shown.learner.names:
            if not is_hidden.any():
                return encoder, []
            counts += ~self.empty_in(other)
            is_hidden &= counts < COMMON_TASKS
        pairs = zip(encoder.features, self.shown.starts, strict=False)
        hidden = [f.name for f, start in pairs if f in self._numbers and is_hidden[start]]
        features = (_ignored(f) if f.name in hidden else f for f in encoder.features)
        return replace(encoder, features=tuple(features)), hidden

    @cached_property
    def _numbers(self) -> list[Feature]:
        return [f for f in self.shown.encoder.features if f.type in ("number", "date")]

    @cached_property
    def _layout(self) -> tuple[np.ndarray, ...]:
        """For each number: its position, its blank, two marks, and the hash of its being empty."""
        starts = dict(
            zip((f.name for f in self.shown.encoder.features), self.shown.starts, strict=False)
        )
        rows = [(starts[f.name], f.blank[0], f.is_late, shows_gaps(f)) for f in self._numbers]
        hashes = _hashes((feature.name, IS_EMPTY) for feature in self._numbers)
        return (*map(np.array, zip(*rows, strict=True)), hashes)

    def _in_table(self, rows: Table) -> Iterator[tuple[Trait, np.ndarray]]:
        """Yield the traits that a table may show, each with marks on the rows that do."""
        target, codes = self.shown.encoder.target, rows.groups.codes
        if target.unit:
            yield (None, HAS_UNIT), quantities.has_unit(rows.column(target.name), target.unit)
        for feature in (feature for feature in self._numbers if feature.name in rows):
            if feature.unit:
                yield (
                    (feature.name, HAS_UNIT),
                    quantities.has_unit(rows.column(feature.name), feature.unit),
                )
            for code in feature.codes if feature.type == "number" else ():
                yield (feature.name, code), sentinels.is_code(feature.as_written(rows), (code,))
            if not self.shown.is_in_rows and (is_gap := np.isnan(feature.values(rows))).any():
                yield (feature.name, IS_EMPTY), (np.bincount(codes, ~is_gap) == 0)[codes]


def shows_gaps(feature: Feature) -> bool:
    """Tell whether an empty cell is known once encoded: by a mark, or by a mean of many digits."""
    is_odd = not feature.tolerance and feature.fill != float(f"{feature.fill:.9g}")
    return feature.marks_missing or is_odd


def without(encoder: TableEncoder, gone: set[Trait]) -> TableEncoder:
    """Take units and codes out of an encoding. The remaining tasks wrote plain numbers."""

    def unit_of(name: str | None, unit: str | None) -> str | None:
        # Plain percentages and durations were converted, and must go on being so.
        return "" if (name, HAS_UNIT) in gone and unit not in quantities.NEVER_PLAIN else unit

    features = []
    for feature in encoder.features:
        codes = tuple(code for code in feature.codes if (feature.name, code) not in gone)
        features.append(replace(feature, unit=unit_of(feature.name, feature.unit), codes=codes))
    target = replace(encoder.target, unit=unit_of(None, encoder.target.unit))
    return replace(encoder, features=tuple(features), target=target)


def _ignored(feature: Feature) -> Feature:
    """Return a feature that has no statistics, and that takes every value as the mean."""
    return replace(feature, fill=0.0, centre=0.0, scale=1.0, tolerance=math.inf, unit="", codes=())


def _hashes(traits: Iterable[Trait]) -> np.ndarray:
    return name_hashes(f"{column}\1{trait}" for column, trait in traits)
