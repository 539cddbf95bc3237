"""From the ``data`` config to training, held-out and evaluation tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torch_lifelong.cli.config import create
from torch_lifelong.core.task import Task
from torch_lifelong.data import episodes
from torch_lifelong.data.batches import Arrival, arrivals
from torch_lifelong.data.parsing import rows_by_name
from torch_lifelong.data.read import read_table
from torch_lifelong.data.sources import read_folder, renamed
from torch_lifelong.data.split import Rule, Split, evaluation_names, split_rows
from torch_lifelong.errors import InputError
from torch_lifelong.model import Model

ENCODING_KEYS = ("features", "ignore", "categorical", "kind", "positive")
MODEL_KEYS = ("task", "target", "input", "scale", "decimal", "dates", *ENCODING_KEYS)
_SPLIT_KEYS = ("test_fraction", "max_rows", "shuffle", "validate", "evaluation_fraction")
_FEED_KEYS = ("split", "order", "batch", "repeats", "bandit", "actions")
_CUT_KEYS = ("ways", "episodes", "shots", "queries", "evaluation")


class Prepared(NamedTuple):
    """A table, split and encoded."""

    train: list[Task]
    test: list[Task]
    evaluation: list[Task]  # the training rows of tasks that are not to be learned
    rows: pd.DataFrame | None = None  # that they came from, unless they were drawn as episodes
    arrivals: Sequence[Arrival] = ()  # if rows are replayed; ``train`` then holds their pieces


def read_stream(model: Model, data: dict[str, Any], seed: int) -> Prepared:
    """Read and prepare the source, and any second one that holds evaluation tasks."""
    prepared = prepare(model, _read_source(data, model), data, seed)
    if data["evaluation"]["path"] is None:
        return prepared
    if "path" not in data:
        raise InputError("data.evaluation.path needs data=table or data=folder.")
    own = {key: value for key, value in data["evaluation"].items() if key != "points"}
    own = (
        data
        | own
        | {"evaluation_fraction": 0, "validate": False, "order": "tasks", "repeats": True}
    )
    aside = prepare(model, _read_source(own, model), own, seed)
    if not aside.test:
        raise InputError("Evaluation tasks need held-out rows: raise the queries or test_fraction.")
    tests, trains = _set_aside(aside.test), _set_aside(aside.train)
    return prepared._replace(test=prepared.test + tests, evaluation=prepared.evaluation + trains)


def read_rows(model: Model, data: dict[str, Any], *, labelled: bool) -> pd.DataFrame:
    """Read a table or a folder of images for a saved model."""
    path = Path(str(data["path"])).expanduser()
    if path.is_dir() and model.encoding and model.encoding.input:
        return renamed(read_folder(path, labelled=labelled), model.columns, model.encoding)
    expected = model.input_columns() + [model.columns.target] * labelled
    options = {"sheet": data["sheet"], "raw": model.takes_raw_inputs, "limits": model.limits}
    return read_table(path, expected, data["encoding"], **options)


def prepare(model: Model, table: pd.DataFrame, data: dict[str, Any], seed: int) -> Prepared:
    """Split the table, and encode all parts by its training rows."""
    roles: dict[str, Any] = {"task": model.columns.task, "target": model.columns.target}
    if data.get("episodes") is not None:
        sizes = (data[key] for key in ("episodes", "ways", "shots", "queries"))
        shots, queries = episodes.episodes(table, *sizes, **roles, seed=seed)
        return _encoded(model, shots, queries, shots, data, seed)
    if data.get("ways") is not None:
        table = episodes.class_splits(table, data["ways"], **roles, seed=seed)
    rows = model.rows_to_learn(table, repeats=data.get("repeats") is True)
    if not len(rows):
        raise InputError(
            "The model has been given all these rows before, if partly as held-out rows. "
            "data.repeats=true learns them again."
        )
    rule = Rule(**data.get("split", {}))
    rows = rule.in_order(rows, model.locale(rows))
    train, test = _split(model, rows, rule, data, seed)
    shots = rows.iloc[train]
    order = rows if data.get("ways") is None else shots
    prepared = _encoded(model, shots, rows.iloc[test], order, data, seed)._replace(rows=rows)
    if data.get("order") != "rows":
        return prepared
    indices = {
        name: train[own] for name, own in rows_by_name(model.columns.task_names(shots)).items()
    }
    stream = arrivals(prepared.train, indices, data["batch"])
    return prepared._replace(train=[t for each in stream for t in each.tasks], arrivals=stream)


def _encoded(
    model: Model,
    train: pd.DataFrame,
    test: pd.DataFrame,
    order: pd.DataFrame,
    data: dict[str, Any],
    seed: int,
) -> Prepared:
    """Encode the parts, and draw evaluation tasks from their names as ``order`` has them."""
    tasks = {task.name: task for task in model.tasks(train)}
    names = model.columns.task_names(order)
    aside = evaluation_names(names[names.isin(tasks)], data.get("evaluation_fraction", 0), seed)
    if aside and not len(test):
        raise InputError("Evaluation tasks need held-out rows: raise data.test_fraction.")
    if known := [name for name in aside if name in model.learner]:
        raise InputError(
            f"Task {known[0]!r} was drawn for evaluation, but the model has learned it."
        )
    evaluation = [tasks.pop(name) for name in aside]
    return Prepared(list(tasks.values()), model.tasks(test) if len(test) else [], evaluation)


def _split(model: Model, rows: pd.DataFrame, rule: Rule, data: dict[str, Any], seed: int) -> Split:
    def divide(part: pd.DataFrame, rule: Rule, **settings: Any) -> Split:
        names, fraction = model.columns.task_names(part), data["test_fraction"]
        held_out = rule.held_out(part, names, fraction, seed, model.locale(rows))
        return split_rows(names, fraction, seed, held_out=held_out, **settings)

    split = divide(rows, rule, max_rows=data["max_rows"], shuffle=data["shuffle"])
    if not data.get("validate"):
        return split
    inner = divide(rows.iloc[split.train], replace(rule, after=None, column=None))
    return Split(split.train[inner.train], split.train[inner.test])


def _read_source(data: dict[str, Any], model: Model) -> pd.DataFrame:
    ours = MODEL_KEYS + _SPLIT_KEYS + _FEED_KEYS + _CUT_KEYS
    source = {key: data[key] for key in data if key not in ours}
    if "encoding" in source:
        expected = [*model.input_columns(), model.columns.target]
        # Bound here, as Hydra would take a `${` in a column's name for an interpolation.
        read = create("data", source, _partial_=True)
        table = read(expect=expected, raw=model.takes_raw_inputs, limits=model.limits)
    else:
        table = create("data", source)
    return renamed(table, model.columns, model.encoding)


def _set_aside(tasks: Iterable[Task]) -> list[Task]:
    """Keep names apart from those of the tasks that are learned."""
    return [task.replace(name=f"evaluation/{task.name}") for task in tasks]
