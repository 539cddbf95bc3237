"""A table's encoding and a learner, as one thing to train, use and save."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from torch_lifelong.core.capabilities import Forgets
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Kind, Label, Task
from torch_lifelong.data.batches import arrivals
from torch_lifelong.data.duplicates import SeenRows, overlaps
from torch_lifelong.data.encoder import Columns, Encoding, aliases, locale_of
from torch_lifelong.data.episodes import require_tasks
from torch_lifelong.data.parsing import Locale, rows_by_name
from torch_lifelong.data.sources import from_arrays, from_dataset, renamed
from torch_lifelong.errors import InputError, InputWarning, listing, require, suggestion
from torch_lifelong.extractors import Extraction, Extractor
from torch_lifelong.extractors.base import stacked
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.model import serialization
from torch_lifelong.model.checks import check_size, warn_of_novelties
from torch_lifelong.model.export import export
from torch_lifelong.model.predictions import (
    concat_predictions,
    predict_columns,
    predict_prequential,
)
from torch_lifelong.representations import Backbones
from torch_lifelong.utils.limits import Limits

Table: TypeAlias = pd.DataFrame | Mapping[str, Any] | Dataset[Any]
_NO_TABLE = "Nothing has been learned from a table yet."


class Model:
    """A learner that reads tables. The first table that it learns fixes the encoding.

    A table is a DataFrame, or a mapping of the arrays ``x``, ``y`` and ``task``, or a torch
    ``Dataset`` of ``(x, y, task)``.

    Args:
        learner: Any learner.
        task: The column that names each row's task.
        target: The column to predict.
        input: A column of texts, or of images or their paths.
        extractor: A frozen network for that column, whose features come before the other
            columns'. With no such column, it takes the encoded rows.
        extraction: How it is run, and where its features are cached.
        features: The input columns; by default, all others.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        kind: By default two values are binary, other numbers regression and other text multiclass.
        positive: The label whose probability is predicted; by default, the one that sorts last.
        scale: Whether to standardise numbers.
        decimal: ``"point"`` or ``"comma"``, for numbers held as text; by default, as they show.
        dates: ``"day_first"``, ``"month_first"`` or ``"year_first"``; by default, as they show.
        limits: The sizes beyond which a table is refused.

    >>> from torch_lifelong.learners import Hierarchical
    >>> rows = pd.DataFrame(dict(shop=list("aaabbb"), price=[1, 2, 3] * 2, sold=[9, 7, 5] * 2))
    >>> model = Model(Hierarchical(), task="shop", target="sold").learn(rows)
    >>> model.predict(pd.DataFrame({"shop": ["b"], "price": [4]}))["prediction"].round().tolist()
    [3.0]
    """

    def __init__(
        self,
        learner: Learner[Any],
        task: str = "task",
        target: str = "y",
        *,
        input: str | None = None,
        extractor: nn.Module | None = None,
        extraction: Extraction | None = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        kind: Kind | None = None,
        positive: Label | None = None,
        scale: bool = True,
        decimal: str | None = None,
        dates: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        require(isinstance(learner, Learner), "learner", learner, "a Learner")
        self.learner = learner
        self.decimal, self.dates, self.limits = decimal, dates, limits or Limits()
        self.columns = Columns(
            str(task),
            str(target),
            None if features is None else _names(features),
            _names(ignore),
            _names(categorical),
            kind,
            serialization.get_config(positive),
            scale,
            None if input is None else str(input),
        )
        self.encoding: Encoding | None = None
        self.extraction = extraction or Extraction()
        self._ledger = SeenRows()
        self._frozen = None if extractor is None else Frozen(extractor)

    @property
    def extractor(self) -> Extractor | None:
        """The frozen extractor, if there is one."""
        return self._frozen.extractor if self._frozen else None

    @property
    def takes_raw_inputs(self) -> bool:
        """Whether the model, or else its learner, has an extractor."""
        return self._frozen is not None or self.learner.takes_raw_inputs

    def tasks(self, table: Table) -> list[Task]:
        """Encode a table as tasks, in order of first appearance."""
        rows, columns = self.rows_to_learn(table, repeats=True), self.columns
        locale, names = self.locale(rows), columns.task_names(rows)
        if self.learner.kinds == ("multiclass",):
            columns = replace(columns, kind=columns.kind or "multiclass")
        encoding = self.encoding or Encoding.fit(rows, columns, locale)
        self.learner.check_kind(encoding.target.kind)
        check_size(self.limits, self.learner, encoding, rows, names)
        x = self._inputs(encoding, rows, locale)
        if isinstance(x, np.ndarray) and x.shape[1] != len(encoding.names):
            check_size(self.limits, self.learner, encoding, rows, names, x.shape[1])
        tasks = encoding.tasks(rows, x, names, locale)
        warn_of_novelties(self.learner, encoding, tasks)
        self.encoding = encoding
        return tasks

    def learn(self, table: Table, *, repeats: bool = False) -> Self:
        """Learn a table's tasks one after another. Bad input is refused before any is learned.

        Rows that came in an earlier table are left out with a warning, unless ``repeats``.
        """
        rows = self.rows_to_learn(table, repeats=repeats)
        learned = []
        try:
            for task in self.tasks(rows) if len(rows) else ():
                learned.append(self.learner.learn(task).task.name)
        finally:  # so that the same call goes on after an interruption
            self.note_learned(rows, learned)
        self.learner.consolidate()
        return self

    def prequential(self, table: Table, batch: int = 1, *, repeats: bool = False) -> pd.DataFrame:
        """Go through rows in their order: predict ``batch`` of them, then learn them, and so on.

        Returns:
            What ``predict`` would have given for each row that was learned, without intervals.
        """
        rows = self.rows_to_learn(table, repeats=repeats)
        if not len(rows):
            return pd.DataFrame({"prediction": []}, rows.index)
        stream = arrivals(self.tasks(rows), rows_by_name(self.columns.task_names(rows)), batch)
        parts = []
        for arrival in stream:
            parts += [predict_prequential(self.learner, task) for task in arrival.tasks]
            for task in arrival.tasks:
                self.learner.learn(task)
        self.note_learned(rows, self.learner.names)
        self.learner.consolidate()
        return concat_predictions(parts, [own for each in stream for own in each.indices]).set_axis(
            rows.index
        )

    replay = prequential

    def forget(self, *names: str) -> Self:
        """Take tasks out, and refit what the others share."""
        learner = self.learner
        if not isinstance(learner, Forgets):
            raise InputError(f"{type(learner).__name__} cannot forget; hierarchical and ella can.")
        for name in names:
            if name not in learner:
                hint = suggestion(str(name), learner.names)
                raise InputError(f"The model has no task {name!r}. {hint}")
        learner.forget(*names)
        for name in names:
            self._ledger.entries.pop(name, None)
        return self

    def predict(self, table: Table, level: float | None = 0.9) -> pd.DataFrame:
        """Predict each row, under the table's own index.

        Args:
            table: Its target column, if any, is not read.
            level: The coverage of intervals, where the learner has them; ``None`` for none.

        Returns:
            The column ``prediction``. Classification adds ``probability``: of the positive label
            if binary, otherwise of the predicted one. Regression may add ``lower`` and ``upper``.
        """
        if self.encoding is None or not self.learner.names:
            raise InputError(_NO_TABLE)
        rows = self._frame(table)
        groups = self._groups(rows)
        size = 8e-9 * len(rows) * len(self.encoding.names)
        self.limits.check("memory_gb", size, "These rows take {} GB when encoded")
        x = self._inputs(self.encoding, rows, self.locale(rows))
        parts = [predict_columns(self.learner, name, x[own], level) for name, own in groups.items()]
        return concat_predictions(parts, list(groups.values())).set_axis(rows.index)

    def input_columns(self) -> list[str]:
        """Return the columns that a table needs for prediction."""
        features = self.encoding.features if self.encoding else ()
        raw = self.encoding.input.name if self.encoding and self.encoding.input else None
        named = [self.columns.task, raw or self.columns.input]
        return [*filter(None, named), *(feature.name for feature in features)]

    def export(self, task: str | None, path: str | Path) -> dict[str, Any]:
        """Write one task's predictor for ``torch.export.load``, and describe what it takes."""
        if self.encoding is None or not self.learner.names:
            raise InputError(_NO_TABLE)
        learner = self.learner if self.learner.anchor.is_cpu else deepcopy(self.learner).cpu()
        extractor = self.extractor and self.extractor.cpu()
        return export(learner, extractor, self.encoding, task, Path(path).expanduser())

    def save(self, path: str | Path) -> None:
        """Write ``model.pt`` in the folder ``path``, or to a ``path`` that ends in ``.pt``."""
        plain = {
            "columns": asdict(self.columns),
            "encoding": self.encoding and self.encoding.to_plain(),
            "ledger": vars(self._ledger),
        }
        serialization.write(path, self.learner, self.extractor, **plain)

    def locale(self, rows: pd.DataFrame) -> Locale:
        """Return how a table writes numbers and dates."""
        return rows.attrs.get("notation") or locale_of(
            rows, self.columns, self.encoding, self.decimal, self.dates
        )

    def rows_to_learn(self, table: Table, *, repeats: bool) -> pd.DataFrame:
        """Return the rows that have a task and a target, and that are new unless ``repeats``."""
        rows = self._frame(table)
        require_tasks(rows, self.columns.task)
        rows = self.columns.labelled(rows)
        rows.attrs["notation"] = self.locale(rows)  # a part of the rows may not show it
        if repeats:
            return rows
        seen = overlaps(rows)
        if self._ledger.entries:
            fresh = np.flatnonzero(~seen)
            indices, hashes = self._hashes(rows.iloc[fresh])
            for name, marks in self._ledger.repeated(hashes).items():
                seen[fresh[indices[name]]] = marks
        if seen.any():
            warnings.warn(
                f"{seen.sum():,} of {len(rows):,} rows came in an earlier table, and are left out. "
                "To learn them again, set data.repeats=true (in Python, repeats=True).",
                InputWarning,
                stacklevel=3,
            )
        return rows[~seen]

    def note_learned(self, rows: pd.DataFrame, names: Sequence[str]) -> None:
        """Remember the rows of some tasks, to know them if they come again."""
        if names:
            hashes = self._hashes(rows)[1]
            self._ledger.record({name: hashes[name] for name in names if name in hashes})

    def _hashes(self, rows: pd.DataFrame) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the places of each task's rows, and their hashes."""
        assert self.encoding is not None
        indices = rows_by_name(self.columns.task_names(rows))
        hashes = self.encoding.hashes(rows, self.locale(rows))
        return indices, {name: hashes[own] for name, own in indices.items()}

    def _frame(self, table: Table) -> pd.DataFrame:
        if isinstance(table, Dataset):
            table = from_dataset(table)
        elif isinstance(table, Mapping):
            table = from_arrays(table, raw=self.takes_raw_inputs)
        is_frame = isinstance(table, pd.DataFrame)
        require(is_frame, "table", type(table), "a DataFrame, arrays or a Dataset")
        table = renamed(table, self.columns, self.encoding).copy(deep=False)
        if self.learner.names and self.columns.task in table and "aliases" not in table.attrs:
            table.attrs["aliases"] = aliases(self.columns.task_names(table), self.learner)
        return table

    def _inputs(self, encoding: Encoding, rows: pd.DataFrame, locale: Locale) -> Any:
        """Return what the learner takes: features ``(n, d)``, or raw inputs."""
        x = encoding.inputs(rows, locale)
        if not len(rows):
            return np.empty((0, self.learner.n_features))
        raw = encoding.input.read(rows) if encoding.input else None
        if self._frozen:
            found = self._frozen.features(Inputs(x) if raw is None else raw, self.extraction)
            for module in self.learner.modules():
                if isinstance(module, Backbones) and not module.widths:
                    module.widths = {name: part.shape[1] for name, part in found.items()}
            return np.hstack([*found.values(), x[:, :0] if raw is None else x])
        if encoding.input is None or raw is None:
            return x
        if self.learner.takes_raw_inputs:
            if encoding.features:
                raise InputError(
                    f"The learner's network reads {encoding.input.name!r} alone. Leave the other "
                    f"columns out with data.features=[]: {listing(encoding.names, 4)}."
                )
            return raw
        if encoding.input.type != "array":
            raise InputError(
                f"{encoding.input.type.capitalize()}s need an extractor, such as "
                "extractor=huggingface extractor.name=NAME."
            )
        return np.hstack([stacked(list(raw), 0).flatten(1).numpy(), x])

    def _groups(self, rows: pd.DataFrame) -> dict[str | None, np.ndarray]:
        """Return the positions of each known task's rows, and under ``None`` those of the rest."""
        if not (self.learner.needs_names and len(rows)):
            return {None: np.arange(len(rows))}
        names = self.columns.task_names(rows)
        named = rows_by_name(names)
        groups: dict[str | None, np.ndarray] = {n: p for n, p in named.items() if n in self.learner}
        if unknown := [name for name in named if name not in groups]:
            self.columns.refuse_totals(names[names.isin(unknown)])
            warnings.warn(
                f"No task was learned under {listing(unknown)}, so those rows are predicted "
                "from what all tasks share.",
                InputWarning,
                stacklevel=3,
            )
            groups[None] = np.concatenate([named[name] for name in unknown])
        return groups


def load(path: str | Path, *, trust: bool = False) -> Model:
    """Open a saved model, on the CPU.

    Args:
        path: The folder that holds ``model.pt``, or the file.
        trust: Allow the file to name classes of your own, which are then imported.
    """
    with serialization.opened(path, trust) as saved:
        model = Model(saved["learner"], extractor=saved["extractor"], **saved["columns"])
        model.encoding = saved["encoding"] and Encoding.from_plain(saved["encoding"])
        model._ledger = SeenRows(**saved.get("ledger", {}))
    return model


def _names(columns: Sequence[str]) -> tuple[str, ...]:
    return (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
