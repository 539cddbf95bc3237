"""From the ``data`` config to a model and its training and held-out tasks."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torch_lifelong import blueprint
from torch_lifelong.cli.config import create
from torch_lifelong.errors import InputError
from torch_lifelong.model import Model, load
from torch_lifelong.tasks.split import split_rows
from torch_lifelong.tasks.task import Task

ENCODING_KEYS = ("features", "ignore", "categorical", "kind", "positive")
_MODEL_KEYS = ("task", "target", "scale", "decimal", *ENCODING_KEYS)
_SPLIT_KEYS = ("test_fraction", "max_rows", "shuffle")


class Prepared(NamedTuple):
    """A table, split and encoded."""

    train: list[Task]
    test: list[Task]


def open_model(config: dict[str, Any]) -> Model:
    """Make a new model, or load the one to go on from."""
    data = config["data"]
    if config["model"] is not None:
        return saved_model(config)
    if "path" in data and not str(data["path"]).lower().endswith(".npz"):
        for key in ("task", "target"):
            if data[key] is None:
                raise InputError(
                    f"data.{key} is required: name the {key} column, as in data.{key}=..."
                )
    settings = {key: data[key] for key in _MODEL_KEYS if data[key] is not None}
    learner = create("learner", config["learner"])
    blueprint.describe(learner)  # if it cannot be saved, say so before the work
    return Model(learner, **settings)


def saved_model(config: dict[str, Any]) -> Model:
    """Load a model. Only the names of its task and target columns may change."""
    data = config["data"]
    model = load(str(config["model"]), trust=config["trust"] is True)
    asked = Model(model.learner, **{key: data[key] for key in ENCODING_KEYS if data.get(key)})
    for key in ENCODING_KEYS:
        known = [getattr(model.columns, key)]
        if model.encoding and key == "kind":
            known.append(model.encoding.target.kind)
        if data.get(key) and getattr(asked.columns, key) not in known:
            raise InputError(f"data.{key} cannot change: the saved model has its own encoding.")
    model.decimal = data["decimal"]
    for key in ("task", "target"):
        if data.get(key) is not None:
            model.columns = replace(model.columns, **{key: str(data[key])})  # type: ignore[arg-type]
    if model.encoding:
        target = replace(model.encoding.target, name=model.columns.target)
        model.encoding = replace(model.encoding, target=target)
    return model


def read_source(data: dict[str, Any], model: Model) -> pd.DataFrame:
    """Read, download or generate the table."""
    source = {key: value for key, value in data.items() if key not in _MODEL_KEYS + _SPLIT_KEYS}
    if "path" in source:
        source["expect"] = [*model.input_columns(), model.columns.target]
    table: pd.DataFrame = create("data", source)
    return table


def prepare(model: Model, table: pd.DataFrame, data: dict[str, Any], seed: int) -> Prepared:
    """Split the table, and encode both parts by its training rows."""
    rows = model.columns.labelled(table)
    split = split_rows(
        model.columns.task_names(rows),
        data["test_fraction"],
        seed,
        max_rows=data["max_rows"],
        shuffle=data["shuffle"],
    )
    train = model.tasks(rows.iloc[split.train])
    return Prepared(train, model.tasks(rows.iloc[split.test]) if len(split.test) else [])


def source_name(data: dict[str, Any], choice: str) -> str:
    """Name the data for a heading."""
    return Path(str(data["path"])).name if "path" in data else choice


def fingerprint(prepared: Prepared, model: Model) -> str:
    """Hash what a run starts from: the tasks, and the model before it learns them."""
    digest = hashlib.sha256()
    for task in (*prepared.train, *prepared.test):
        digest.update(repr((task.name, task.classes)).encode())
        digest.update(task.x.numpy().tobytes() + task.y.numpy().tobytes())
    for value in model.learner.state_dict().values():
        digest.update(value.cpu().numpy().tobytes())
    return digest.hexdigest()
