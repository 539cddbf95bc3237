"""A frozen model that predicts raw records, one at a time."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, overload

import numpy as np
import pandas as pd

from torch_lifelong.core.predictor import no_grad_or_autocast
from torch_lifelong.core.serving import LinearTasks, Served
from torch_lifelong.core.task import LARGEST
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.encode.locale import locale_of
from torch_lifelong.data.encode.roles import ONLY_TASK
from torch_lifelong.data.parse.missing import code_of, codes_of
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError
from torch_lifelong.model.pipeline import Pipeline
from torch_lifelong.model.predictions import Outputs
from torch_lifelong.notices import collecting_notices

Record = Mapping[str, Any]
_EPOCH, _ISO = datetime(1970, 1, 1), re.compile(r"\d{4}-\d\d-\d\d")
_WHOLE, _SLASH = re.compile(r"-?\d+\.0"), re.compile(r"([/\\])")


def freeze_tasks(pipeline: Pipeline, names: Sequence[str]) -> Served | None:
    """Return ``Learner.freeze(names)``, or ``None`` if the model needs more than encoded rows."""
    if pipeline.takes_raw_inputs or not pipeline.encoding or pipeline.encoding.input:
        return None
    with no_grad_or_autocast(pipeline.learner.anchor.device):
        return pipeline.learner.freeze(names)


class _Unusual(Exception):
    """A cell needs the table reader, which also raises any error about it."""


class Predictor:
    """What ``Model.predictor`` returns. It can be pickled, and shared between threads."""

    def __init__(self, model: Pipeline, **options: Any) -> None:
        assert model.encoding is not None
        learner, self._encoder, self._columns = model.learner, model.encoding, model.columns
        self._options, self._outputs = options, Outputs.of(learner, **options)
        names = learner.names if learner.needs_names else []
        self._tasks = {name: index for index, name in enumerate(names)}
        self._served, self._classes = freeze_tasks(model, names), learner.classes(None)
        if (
            self._outputs.asked
            and isinstance(self._served, LinearTasks)
            and not self._served.spread
        ):
            self._served = None  # Only the learner itself knows its intervals.
        self._model = None if self._served else model.copied()
        missing = {f.name: codes_of(self._columns.missing, f.name) for f in self._encoder.features}
        self._missing = {name: codes for name, codes in missing.items() if codes}
        self._notation, self._knows_names = (model.decimal, model.dates), learner.needs_names

    @overload
    def predict(self, records: Record) -> dict[str, Any]: ...
    @overload
    def predict(self, records: Iterable[Record]) -> list[dict[str, Any]]: ...
    def predict(self, records: Any) -> Any:
        """Return ``Model.predict``'s columns for a record as a dict, or a list for several.

        Args:
            records: Each maps columns to cells, as in a table. ``None`` is an empty cell, and a
                task that was not learned is predicted from what all tasks share, and ``new_task``
                is then true.
        """
        if not isinstance(records, Mapping):
            records = list(records)
            if not all(isinstance(record, Mapping) for record in records):
                raise InputError("A predictor takes a dict, or a list of them.")
            return list(map(self.predict, records))
        if self._served is None:
            return self._predict_as_table(records)
        try:
            name, x = self._task_name(records), self._encode(records)
        except (_Unusual, KeyError):
            name, x = self._read_as_table(records)
        task = self._tasks.get(name, self._tasks.get(f"{name}.0", len(self._tasks)))
        values = self._served.row(task, x, self._outputs.asked)
        result = (
            self._named_classes(values.tolist()) if self._classes else self._named_numbers(values)
        )
        result["new_task"] = self._knows_names and task == len(self._tasks)
        return result

    __call__ = predict

    def __repr__(self) -> str:
        return f"Predictor({self._encoder.target.name!r}, {len(self._tasks):,} tasks)"

    def _named_numbers(self, values: np.ndarray) -> dict[str, Any]:
        headings, scale = self._outputs.headings, self._encoder.target.scale
        if scale:
            values = scale.bounded(values[None], self._outputs.asked.levels)[0]
        if not (scale and scale.labels):
            return dict(zip(headings, values.tolist(), strict=True))
        labels = (scale.labels[index] for index in scale.nearest(values))
        return dict(zip(headings, labels, strict=True), position=float(values[0]))

    def _named_classes(self, chances: list[float]) -> dict[str, Any]:
        probability, threshold = max(chances), self._outputs.threshold
        if self._encoder.target.kind == "binary":
            best = int(probability > 0.5 if threshold is None else probability >= threshold)
            chances = [1 - probability, probability]
        else:
            best = chances.index(probability)
        result = {"prediction": self._classes[best], "probability": probability}
        if self._outputs.probabilities:
            pairs = zip(self._classes, chances, strict=True)
            result |= {f"probability_{label}": chance for label, chance in pairs}
        return result

    def _predict_as_table(self, record: Record) -> dict[str, Any]:
        assert self._model is not None
        with collecting_notices() as notices:
            result = self._model.predict([record], **self._options).to_dict("records")[0]
        return result | {"new_task": any(notice.code == "unknown_tasks" for notice in notices)}

    def _task_name(self, record: Record) -> str:
        if not self._columns.task_columns:
            return ONLY_TASK
        parts = [_text(record[name]) for name in self._columns.task_columns if self._knows_names]
        return parts[0] if len(parts) == 1 else "/".join(_SLASH.sub(r"\\\1", p) for p in parts)

    def _encode(self, record: Record) -> np.ndarray:
        """Encode a record of plain cells, without the cost of making a table."""
        encoder = self._encoder
        for name, codes in self._missing.items():
            if code_of(record.get(name)) in codes:
                raise _Unusual
        cells: list[float] = []
        for feature in encoder.features:
            if feature.type == "weight":
                cells.append(math.nan)
            elif feature.is_text:
                cells += feature.inputs(_text(record[feature.name]))
            else:
                cells.append(_number(feature, record[feature.name]))
                if feature.name == encoder.time and math.isnan(cells[-1]):
                    raise _Unusual
        if encoder.has_key_column:
            cells.append(math.nan)
        return encoder.plan.encode(np.array(cells, np.float64)[:, None])[:, 0]

    def _read_as_table(self, record: Record) -> tuple[str, np.ndarray]:
        table = self._columns.blanked(Table.of(pd.DataFrame([record])))
        with collecting_notices():
            locale = locale_of(table, self._columns, self._encoder, *self._notation)
            x = self._encoder.transform(table.with_locale(locale), labelled=False).x
        return self._columns.names_in(table).iloc[0] if self._knows_names else "", np.array(x)[0]


class JointPredictor:
    """What ``Model.predictor`` returns for several targets, whose names prefix their keys."""

    def __init__(self, predictors: Mapping[str, Predictor]) -> None:
        self._predictors = predictors

    def predict(self, records: Any) -> Any:
        """Return every target's answer for a record as one dict, or a list for several."""
        is_one = isinstance(records, Mapping)
        records = [records] if is_one else list(records)
        results: list[dict[str, Any]] = [{} for _ in records]
        for target, predictor in self._predictors.items():
            for result, answer in zip(results, predictor(records), strict=True):
                result.update((f"{target}_{key}", value) for key, value in answer.items())
        return results[0] if is_one else results

    __call__ = predict

    def __repr__(self) -> str:
        return f"JointPredictor({', '.join(map(repr, self._predictors.values()))})"


def _text(cell: Any) -> str:
    """Return one cell as ``Column.text`` would give it."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        raise _Unusual
    text = unicodedata.normalize("NFC", str(cell).strip())
    return text[:-2] if _WHOLE.fullmatch(text) else text


def _number(feature: Feature, cell: Any) -> float:
    """Return a plain number or date as ``Feature.parse`` would give it."""
    is_exposure = feature.type == "exposure"
    if feature.type == "date":
        if feature.codes or feature.zone not in (None, "", "UTC"):
            raise _Unusual
        if isinstance(cell, str) and _ISO.fullmatch(cell):
            with suppress(ValueError):
                cell = date.fromisoformat(cell)
        if type(cell) is date:
            return (cell - _EPOCH.date()).days
        if type(cell) in (datetime, pd.Timestamp) and cell.tzinfo is None:
            return (cell - _EPOCH).total_seconds() / 86_400
    elif isinstance(cell, int | float) and (0 if is_exposure else -LARGEST) < cell < LARGEST:
        if not feature.takes_as_written(cell):
            raise _Unusual
        return cell
    if (cell is None or (isinstance(cell, float) and math.isnan(cell))) and not is_exposure:
        return math.nan
    raise _Unusual
