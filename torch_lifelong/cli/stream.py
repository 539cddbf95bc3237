"""From the ``data`` config to training, held-out and evaluation tasks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torch_lifelong.cli.config import create
from torch_lifelong.errors import InputError
from torch_lifelong.model import Model
from torch_lifelong.tasks import cuts
from torch_lifelong.tasks.files import read_table
from torch_lifelong.tasks.sources import read_folder, renamed
from torch_lifelong.tasks.split import evaluation_names, split_rows
from torch_lifelong.tasks.task import Task

ENCODING_KEYS = ("features", "ignore", "categorical", "kind", "positive")
MODEL_KEYS = ("task", "target", "input", "scale", "decimal", *ENCODING_KEYS)
_SPLIT_KEYS = ("test_fraction", "max_rows", "shuffle", "validate", "evaluation_fraction")
_CUT_KEYS = ("ways", "episodes", "shots", "queries", "evaluation")


class Prepared(NamedTuple):
    """A table, split and encoded."""

    train: list[Task]
    test: list[Task]
    evaluation: list[Task]  # the training rows of tasks that are not to be learned


def read_stream(model: Model, data: dict[str, Any], seed: int) -> Prepared:
    """Read and prepare the source, and any second one that holds evaluation tasks."""
    prepared = prepare(model, _read_source(data, model), data, seed)
    if data["evaluation"]["path"] is None:
        return prepared
    if "path" not in data:
        raise InputError("data.evaluation.path needs data=table or data=folder.")
    own = {key: value for key, value in data["evaluation"].items() if key != "points"}
    own = data | own | {"evaluation_fraction": 0, "validate": False}
    aside = prepare(model, _read_source(own, model), own, seed)
    if not aside.test:
        raise InputError("Evaluation tasks need held-out rows: raise the queries or test_fraction.")
    tests, trains = _set_aside(aside.test), _set_aside(aside.train)
    return Prepared(prepared.train, prepared.test + tests, prepared.evaluation + trains)


def read_rows(model: Model, data: dict[str, Any], *, labelled: bool) -> pd.DataFrame:
    """Read a table or a folder of images for a saved model."""
    path = Path(str(data["path"])).expanduser()
    if path.is_dir() and model.encoding and model.encoding.input:
        return renamed(read_folder(path, labelled=labelled), model.columns, model.encoding)
    expected = model.input_columns() + [model.columns.target] * labelled
    return read_table(path, expected, data["encoding"], raw=model.takes_raw_inputs)


def prepare(model: Model, table: pd.DataFrame, data: dict[str, Any], seed: int) -> Prepared:
    """Split the table, and encode all parts by its training rows."""
    train, test = _split(model, table, data, seed)
    tasks = {task.name: task for task in model.tasks(train)}
    fraction = data.get("evaluation_fraction", 0)
    order = table if data.get("ways") is None else train
    names = model.columns.task_names(order)
    aside = evaluation_names(names[names.isin(tasks)], fraction, seed)
    if aside and not len(test):
        raise InputError("Evaluation tasks need held-out rows: raise data.test_fraction.")
    if known := [name for name in aside if name in model.learner]:
        raise InputError(
            f"Task {known[0]!r} was drawn for evaluation, but the model has learned it."
        )
    evaluation = [tasks.pop(name) for name in aside]
    return Prepared(list(tasks.values()), model.tasks(test) if len(test) else [], evaluation)


def _split(
    model: Model, table: pd.DataFrame, data: dict[str, Any], seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    roles: dict[str, Any] = {"task": model.columns.task, "target": model.columns.target}
    if data.get("episodes") is not None:
        sizes = (data[key] for key in ("episodes", "ways", "shots", "queries"))
        return cuts.episodes(table, *sizes, **roles, seed=seed)
    if data.get("ways") is not None:
        table = cuts.class_splits(table, data["ways"], **roles, seed=seed)
    cuts.require_tasks(table, model.columns.task)
    rows = model.columns.labelled(table)
    names = model.columns.task_names(rows)
    settings = {"max_rows": data["max_rows"], "shuffle": data["shuffle"]}
    train, test = split_rows(names, data["test_fraction"], seed, **settings)
    if data.get("validate"):
        train, test = (
            train[part] for part in split_rows(names.iloc[train], data["test_fraction"], seed)
        )
    return rows.iloc[train], rows.iloc[test]


def _read_source(data: dict[str, Any], model: Model) -> pd.DataFrame:
    source = {key: data[key] for key in data if key not in MODEL_KEYS + _SPLIT_KEYS + _CUT_KEYS}
    if "encoding" in source:
        source["expect"] = [*model.input_columns(), model.columns.target]
        source["raw"] = model.takes_raw_inputs
    return renamed(create("data", source), model.columns, model.encoding)


def _set_aside(tasks: Iterable[Task]) -> list[Task]:
    """Keep names apart from those of the tasks that are learned."""
    return [task.replace(name=f"evaluation/{task.name}") for task in tasks]
