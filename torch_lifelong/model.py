"""A table's encoding and a learner, as one thing to train, use and save."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch

from torch_lifelong import blueprint
from torch_lifelong.errors import InputError, InputWarning, listing, require
from torch_lifelong.learners.base import GivesIntervals, Learner
from torch_lifelong.storage import read_tensors, replacing
from torch_lifelong.tasks.cells import guess_decimal
from torch_lifelong.tasks.encoding import Columns, Encoding, rows_by_name
from torch_lifelong.tasks.files import from_arrays
from torch_lifelong.tasks.task import Kind, Label, Task

FORMAT = 1
FILE_NAME = "model.pt"

Table: TypeAlias = pd.DataFrame | Mapping[str, Any]


class Model:
    """A learner that reads tables. The first table that it learns fixes the encoding.

    A table is a DataFrame, or a mapping of the arrays ``x``, ``y`` and ``task``.

    Args:
        learner: Any learner.
        task: The column that names each row's task.
        target: The column to predict.
        features: The input columns; by default, all others.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        kind: By default two values are binary, other numbers regression and other text multiclass.
        positive: The label whose probability is predicted; by default, the one that sorts last.
        scale: Whether to standardise numbers.
        decimal: ``"point"`` or ``"comma"``, for numbers held as text; by default, as they show.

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
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        kind: Kind | None = None,
        positive: Label | None = None,
        scale: bool = True,
        decimal: str | None = None,
    ) -> None:
        require(isinstance(learner, Learner), "learner", learner, "a Learner")
        self.learner = learner
        self.decimal = decimal
        self.columns = Columns(
            str(task),
            str(target),
            None if features is None else _names(features),
            _names(ignore),
            _names(categorical),
            kind,
            blueprint.describe(positive),
            scale,
        )
        self.encoding: Encoding | None = None

    def tasks(self, table: Table) -> list[Task]:
        """Encode a table as tasks, in order of first appearance."""
        rows = self.columns.labelled(_frame(table))
        decimal = self._decimal(rows)
        encoding = self.encoding or Encoding.fit(rows, self.columns, decimal)
        self.learner.check_kind(encoding.target.kind)
        tasks = encoding.tasks(rows, self.columns.task_names(rows), decimal)
        self.encoding = encoding
        return tasks

    def learn(self, table: Table) -> Self:
        """Learn a table's tasks one after another. Bad input is refused before any is learned."""
        for task in self.tasks(table):
            self.learner.learn(task)
        self.learner.consolidate()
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
            raise InputError("Nothing has been learned yet.")
        rows = _frame(table)
        x = self.encoding.inputs(rows, self._decimal(rows))
        groups: dict[str | None, list[np.ndarray]] = {}
        unknown = []
        for name, places in rows_by_name(self.columns.task_names(rows)).items():
            groups.setdefault(name if name in self.learner else None, []).append(places)
            if name not in self.learner:
                unknown.append(name)
        if unknown:
            warnings.warn(
                f"No task was learned under {listing(unknown)}, so those rows are predicted "
                "from what all tasks share.",
                InputWarning,
                stacklevel=2,
            )
        joined = {name: np.concatenate(parts) for name, parts in groups.items()}
        joined = joined or {None: np.arange(0)}
        results = [self._predict(name, x[places], level) for name, places in joined.items()]
        order = np.argsort(np.concatenate(list(joined.values())))
        columns = {
            key: np.concatenate([part[key] for part in results])[order] for key in results[0]
        }
        return pd.DataFrame(columns, index=rows.index).infer_objects()

    def input_columns(self) -> list[str]:
        """Return the columns that a table needs for prediction."""
        features = self.encoding.features if self.encoding else ()
        return [self.columns.task, *(feature.name for feature in features)]

    def save(self, path: str | Path) -> None:
        """Write ``model.pt`` in the folder ``path``, or to a ``path`` that ends in ``.pt``."""
        contents = {
            "format": FORMAT,
            "columns": asdict(self.columns),
            "encoding": self.encoding and self.encoding.to_plain(),
            "learner": blueprint.describe(self.learner),
            "state": {key: value.cpu() for key, value in self.learner.state_dict().items()},
        }
        with replacing(model_file(path)) as file:
            torch.save(contents, file)

    def _decimal(self, rows: pd.DataFrame) -> str | None:
        marks = {"point": ".", ".": ".", "comma": ",", ",": ","}
        require(self.decimal in (None, *marks), "decimal", self.decimal, "'point' or 'comma'")
        return marks[self.decimal] if self.decimal else guess_decimal(rows)

    def _predict(self, name: str | None, x: np.ndarray, level: float | None) -> dict[str, Any]:
        learner = self.learner
        values = learner.predict(name, x).numpy()
        if learner.kind == "regression":
            if level is None or not isinstance(learner, GivesIntervals):
                return {"prediction": values}
            lower, upper = learner.predict_interval(name, x, level)
            return {"prediction": values, "lower": lower.numpy(), "upper": upper.numpy()}
        classes = np.array(learner.classes(name), dtype=object)
        if learner.kind == "binary":
            return {"prediction": classes[(values > 0.5).astype(int)], "probability": values}
        return {"prediction": classes[values.argmax(1)], "probability": values.max(1)}


def load(path: str | Path, *, trust: bool = False) -> Model:
    """Open a saved model, on the CPU.

    Args:
        path: The folder that holds ``model.pt``, or the file.
        trust: Allow the file to name classes of your own, which are then imported.
    """
    file = model_file(path)
    if not file.is_file():
        raise InputError(f"There is no model at {str(file)!r}.")
    foreign = f"{str(file)!r} is damaged, or is not a torch_lifelong model."
    contents = read_tensors(file)
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise InputError(foreign)
    if contents["format"] > FORMAT:
        raise InputError(
            f"{str(file)!r} has format {contents['format']}, and this version reads up to "
            f"{FORMAT}. Upgrade torch_lifelong."
        )
    try:
        model = Model(blueprint.build(contents["learner"], trust=trust), **contents["columns"])
        model.learner.load_state_dict(contents["state"], assign=True)
        model.encoding = contents["encoding"] and Encoding.from_plain(contents["encoding"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(foreign) from error
    return model


def model_file(path: str | Path) -> Path:
    """Return the file that a model's path stands for."""
    place = Path(path).expanduser()
    return (
        place
        if place.is_file() or (place.suffix == ".pt" and not place.is_dir())
        else place / FILE_NAME
    )


def _frame(table: Table) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    require(isinstance(table, Mapping), "table", type(table), "a DataFrame or a mapping of arrays")
    return from_arrays(table)


def _names(columns: Sequence[str]) -> tuple[str, ...]:
    return (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
