"""The categories, parents and labels that each task's own rows have shown.

Forgetting removes those that no other task has shown, and one task's export leaves out those that
belong to others. A learner's kept rows tell them. For any other learner, they are recorded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.core.capabilities import DropsRows, Recodes
from torch_lifelong.core.learner import Learner
from torch_lifelong.data.dedup.hashing import name_hashes
from torch_lifelong.data.dedup.seen import SeenRows
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.encode.levels import level_of, parent_code
from torch_lifelong.data.parse.booleans import by_truth
from torch_lifelong.data.table import Table
from torch_lifelong.model.dedup import drops_rows

# A column's name, or None for the target, and one of its levels, labels or ratings.
Value = tuple[str | None, Any]
# The mean square of an indicator that no row has is below this, even in a rounded summary.
ABSENT = 1e-12
NAMED = ("group", "parent")  # The hashed types whose levels the encoding names.
COMMON_TASKS = 3  # A value that this many tasks have shown is no longer one task's own.


@dataclass(frozen=True)
class ShownValues:
    """Finds each task's values, among those that the encoding holds.

    Attributes:
        is_fixed: Whether a network reads the encoded rows, so that the learner has no columns.
    """

    learner: Learner[Any]
    encoder: TableEncoder
    seen: SeenRows
    is_fixed: bool

    @cached_property
    def values(self) -> list[Value]:
        """All the values that the encoding holds. Two labels such as yes and no are no task's."""
        values: list[Value] = []
        for feature in self.encoder.features:
            values += [(feature.name, level) for level in _levels(feature)]
        target = self.encoder.target
        if target.scale and not target.scale.is_declared:
            return values + [(None, step) for step in target.scale.steps]
        is_named = target.likelihood.per_class or not (target.numeric or by_truth(target.classes))
        return values + [(None, label) for label in target.classes if is_named]

    @cached_property
    def starts(self) -> list[int]:
        """The position of each of the encoding's columns among the learner's features."""
        widths = [len(feature.names) for feature in self.encoder.features]
        return (
            self.learner.n_features - len(self.encoder.names) + np.cumsum([0, *widths])
        ).tolist()

    def record(self, rows: Table) -> None:
        """Record the values of rows that have been learned, unless the learner keeps the rows."""
        if self.is_in_rows or not (self.seen.has_values and self.values and len(rows)):
            return
        texts = {f.name: f.values(rows) for f in self.encoder.features if f.is_text}
        columns: dict[str | None, Any] = dict(texts.items())
        if self.values[-1][0] is None:
            columns[None] = self._labels(self.encoder.target.read(rows).to_numpy())
        tasks, hashes = [], []
        for name, cells in columns.items():
            codes, levels = pd.factorize(cells)
            pairs = pd.unique(rows.groups.codes.astype(np.int64) * len(levels) + codes)
            tasks.append(pairs // len(levels))
            hashes.append(_hashes((name, level) for level in levels)[pairs % len(levels)])
        task, names = np.concatenate(tasks), rows.groups.names
        ordered = np.concatenate(hashes)[np.argsort(task, kind="stable")].tobytes()
        ends = pairwise([0, *(8 * np.bincount(task).cumsum()).tolist()])
        self.seen.add_values({n: ordered[a:b] for n, (a, b) in zip(names, ends, strict=True)})

    def by_task(self, names: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield marks on ``values`` for each task. What cannot be known counts as shown."""
        hashes = _hashes(self.values)
        for name in names:
            if self.is_in_rows:
                yield self._in_rows(name)
            elif (recorded := self.seen.values.get(name)) is not None:
                yield np.isin(hashes, np.frombuffer(recorded, "<u8"))
            else:
                yield self._in_summary(name)

    def of_any(self, names: Iterable[str]) -> set[Value]:
        """Return the values that any of these tasks has shown. Unknown names are passed over."""
        marks = np.zeros(len(self.values), bool)
        for task_marks in self.by_task(name for name in names if name in self.learner):
            marks |= task_marks
            if marks.all():
                break
        return set(compress(self.values, marks))

    def of_others(self, name: str) -> set[Value]:
        """Return the values that a task has not shown, and that belong to other tasks.

        Those are their parents, and the values that fewer than ``COMMON_TASKS`` tasks have shown.
        A common value, such as "rain", is nobody's own.
        """
        counts = sum(
            self.by_task(self.learner.names if self.values else ()), np.zeros(len(self.values))
        )
        parents = {feature.name for feature in self.encoder.features if feature.type == "parent"}
        pairs = zip(self.values, counts, strict=True)
        others = {value for value, n in pairs if 0 < n < COMMON_TASKS or value[0] in parents}
        if self.encoder.target.kind == "binary":  # Every task's prediction is of both labels.
            others = {value for value in others if value[0] is not None}
        return others - self.of_any([name])

    @property
    def is_in_rows(self) -> bool:
        """Whether the learner keeps the encoded rows, which then tell each task's values."""
        return drops_rows(self.learner) and not self.is_fixed

    @cached_property
    def _codes(self) -> dict[str, np.ndarray]:
        hashed = (feature for feature in self.encoder.features if feature.type in NAMED)
        return {f.name: np.array(list(map(parent_code, _levels(f))), float) for f in hashed}

    def _labels(self, targets: np.ndarray) -> np.ndarray:
        """Return targets as ``values`` holds them: a rating as its step, or else as a label."""
        scale = self.encoder.target.scale
        return np.array(scale.steps)[scale.nearest(targets)] if scale else targets.astype(object)

    def _in_rows(self, name: str) -> np.ndarray:
        assert isinstance(self.learner, DropsRows)
        task, marks = self.learner.rows_of(name), [np.zeros(0, bool)]
        x = task.x.numpy(force=True)
        for feature, start in zip(self.encoder.features, self.starts, strict=False):
            if feature.type in NAMED:
                marks.append(np.isin(self._codes[feature.name], x[:, start]))
            elif feature.type == "category":
                marks.append(x[:, start : start + len(feature.levels)].any(0))
        if labels := [label for column, label in self.values if column is None]:
            y = task.y.unique().numpy(force=True)
            own = {task.classes[index] for index in y} if task.classes else set(self._labels(y))
            marks.append(np.array([label in own for label in labels]))
        return np.concatenate(marks)

    def _in_summary(self, name: str) -> np.ndarray:
        """Read the categories of a task that has no record from its summary, if it has one."""
        marks = np.ones(len(self.values), bool)
        if isinstance(self.learner, Recodes) and not self.is_fixed:
            _, mean, variance = self.learner.moments_of(name)
            squares = (mean.square() + variance).numpy(force=True)
            features = zip(self.encoder.features, self.starts, strict=False)
            at = [start + i for feature, start in features for i in range(len(feature.levels))]
            marks[: len(at)] = squares[at] > ABSENT
        return marks


def _levels(feature: Feature) -> tuple[str, ...]:
    """Return a category's levels, or those that a parent or a group has named."""
    if feature.is_hashed:
        return tuple(dict.fromkeys(map(level_of, feature.spellings)))
    return feature.levels


def _hashes(values: Iterable[Value]) -> np.ndarray:
    return name_hashes(f"{column}\0{level}" for column, level in values)
