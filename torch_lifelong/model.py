"""A table's encoding and a learner, as one thing to train, use and save."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from torch_lifelong import blueprint
from torch_lifelong.errors import InputError, InputWarning, listing, require
from torch_lifelong.export import export
from torch_lifelong.extractors import Extraction, Extractor
from torch_lifelong.extractors.base import stacked
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.learners.base import GivesIntervals, Learner
from torch_lifelong.representations import Backbones
from torch_lifelong.storage import read_tensors, replacing
from torch_lifelong.tasks.cells import guess_decimal
from torch_lifelong.tasks.cuts import require_tasks
from torch_lifelong.tasks.encoding import Columns, Encoding, rows_by_name
from torch_lifelong.tasks.files import from_arrays
from torch_lifelong.tasks.inputs import Inputs
from torch_lifelong.tasks.sources import from_dataset, renamed
from torch_lifelong.tasks.task import Kind, Label, Task

FORMAT = 1
FILE_NAME = "model.pt"

Table: TypeAlias = pd.DataFrame | Mapping[str, Any] | Dataset[Any]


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
            None if input is None else str(input),
        )
        self.encoding: Encoding | None = None
        self.extraction = extraction or Extraction()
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
        rows, columns = self._frame(table), self.columns
        require_tasks(rows, columns.task)
        rows = columns.labelled(rows)
        decimal = self._decimal(rows)
        if self.learner.kinds == ("multiclass",):
            columns = replace(columns, kind=columns.kind or "multiclass")
        encoding = self.encoding or Encoding.fit(rows, columns, decimal)
        self.learner.check_kind(encoding.target.kind)
        x = self._inputs(encoding, rows, decimal)
        tasks = encoding.tasks(rows, x, columns.task_names(rows), decimal)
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
        rows = self._frame(table)
        groups = self._groups(rows)
        x = self._inputs(self.encoding, rows, self._decimal(rows))
        results = [self._predict(name, x[places], level) for name, places in groups.items()]
        order = np.argsort(np.concatenate(list(groups.values())))
        columns = {
            key: np.concatenate([part[key] for part in results])[order] for key in results[0]
        }
        return pd.DataFrame(columns, index=rows.index).infer_objects()

    def input_columns(self) -> list[str]:
        """Return the columns that a table needs for prediction."""
        features = self.encoding.features if self.encoding else ()
        raw = self.encoding.input.name if self.encoding and self.encoding.input else None
        named = [self.columns.task, raw or self.columns.input]
        return [*filter(None, named), *(feature.name for feature in features)]

    def export(self, task: str | None, path: str | Path) -> dict[str, Any]:
        """Write one task's predictor for ``torch.export.load``, and describe what it takes."""
        if self.encoding is None or not self.learner.names:
            raise InputError("Nothing has been learned yet.")
        learner = self.learner if self.learner.anchor.is_cpu else deepcopy(self.learner).cpu()
        extractor = self.extractor and self.extractor.cpu()
        return export(learner, extractor, self.encoding, task, Path(path).expanduser())

    def save(self, path: str | Path) -> None:
        """Write ``model.pt`` in the folder ``path``, or to a ``path`` that ends in ``.pt``."""
        contents = {
            "format": FORMAT,
            "columns": asdict(self.columns),
            "encoding": self.encoding and self.encoding.to_plain(),
            "learner": blueprint.describe(self.learner),
            "state": _state(self.learner),
            "extractor": blueprint.describe(self.extractor),
            "extractor_state": self.extractor and _state(self.extractor),
        }
        with replacing(model_file(path)) as file:
            torch.save(contents, file)

    def _frame(self, table: Table) -> pd.DataFrame:
        if isinstance(table, Dataset):
            table = from_dataset(table)
        elif isinstance(table, Mapping):
            table = from_arrays(table, raw=self.takes_raw_inputs)
        is_frame = isinstance(table, pd.DataFrame)
        require(is_frame, "table", type(table), "a DataFrame, arrays or a Dataset")
        return renamed(table, self.columns, self.encoding)

    def _inputs(self, encoding: Encoding, rows: pd.DataFrame, decimal: str | None) -> Any:
        """Return what the learner takes: features ``(n, d)``, or raw inputs."""
        x = encoding.inputs(rows, decimal)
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
                    f"A trained extractor reads {encoding.input.name!r} alone. Leave the other "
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
        named = rows_by_name(self.columns.task_names(rows))
        groups: dict[str | None, np.ndarray] = {n: p for n, p in named.items() if n in self.learner}
        if unknown := [name for name in named if name not in groups]:
            warnings.warn(
                f"No task was learned under {listing(unknown)}, so those rows are predicted "
                "from what all tasks share.",
                InputWarning,
                stacklevel=3,
            )
            groups[None] = np.concatenate([named[name] for name in unknown])
        return groups

    def _decimal(self, rows: pd.DataFrame) -> str | None:
        marks = {"point": ".", ".": ".", "comma": ",", ",": ","}
        require(self.decimal in (None, *marks), "decimal", self.decimal, "'point' or 'comma'")
        return marks[self.decimal] if self.decimal else guess_decimal(rows)

    def _predict(self, name: str | None, x: Any, level: float | None) -> dict[str, Any]:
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
        learner, extractor = blueprint.build(
            [contents["learner"], contents["extractor"]], trust=trust
        )
        learner.load_state_dict(contents["state"], assign=True)
        if extractor is not None:
            extractor.load_state_dict(contents["extractor_state"], assign=True)
        model = Model(learner, extractor=extractor, **contents["columns"])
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


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in module.state_dict().items()}


def _names(columns: Sequence[str]) -> tuple[str, ...]:
    return (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
