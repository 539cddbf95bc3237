"""From the ``data`` config to a model and its training and held-out tasks."""

import hashlib
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torch_lifelong import blueprint
from torch_lifelong.cli.config import create, create_learner
from torch_lifelong.curricula import Curriculum, TargetedInfoMax
from torch_lifelong.errors import InputError, InputWarning, listing
from torch_lifelong.model import Model, load, model_file
from torch_lifelong.tasks.split import evaluation_names, split_rows
from torch_lifelong.tasks.task import Task

ENCODING_KEYS = ("features", "ignore", "categorical", "kind", "positive")
_MODEL_KEYS = ("task", "target", "scale", "decimal", *ENCODING_KEYS)
_SPLIT_KEYS = ("test_fraction", "max_rows", "shuffle", "validate", "evaluation_fraction")


class Prepared(NamedTuple):
    """A table, split and encoded."""

    train: list[Task]
    test: list[Task]
    evaluation: list[Task]  # the training rows of tasks that are not to be learned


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
    learner = create_learner(config)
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
    """Split the table, and encode all parts by its training rows."""
    rows = model.columns.labelled(table)
    names = model.columns.task_names(rows)
    settings = {"max_rows": data["max_rows"], "shuffle": data["shuffle"]}
    train, test = split_rows(names, data["test_fraction"], seed, **settings)
    if data.get("validate"):
        train, test = (
            train[part] for part in split_rows(names.iloc[train], data["test_fraction"], seed)
        )
    tasks = {task.name: task for task in model.tasks(rows.iloc[train])}
    aside = evaluation_names(names, data.get("evaluation_fraction", 0), seed)
    if aside and not len(test):
        raise InputError("Evaluation tasks need held-out rows: raise data.test_fraction.")
    if known := [name for name in aside if name in model.learner]:
        raise InputError(
            f"Task {known[0]!r} was drawn for evaluation, but the model has learned it."
        )
    evaluation = [tasks.pop(name) for name in aside]
    return Prepared(
        list(tasks.values()), model.tasks(rows.iloc[test]) if len(test) else [], evaluation
    )


def output_table(config: dict[str, Any]) -> Path:
    """Return ``out``, unless writing a table there would destroy the input or a model."""
    out = Path(str(config["out"])).expanduser()
    sources = (Path(str(config["data"]["path"])).expanduser(), model_file(str(config["model"])))
    if out.is_dir() or out.suffix == ".pt" or out.resolve() in [path.resolve() for path in sources]:
        raise InputError(f"out must name a new table, such as results.csv, not {str(out)!r}.")
    return out


def source_name(data: dict[str, Any], choice: str) -> str:
    """Name the data for a heading."""
    return Path(str(data["path"])).name if "path" in data else choice


def fingerprint(prepared: Prepared, model: Model) -> str:
    """Hash what a run starts from: the tasks, and the model before it learns them."""
    digest = hashlib.sha256()
    for task in (*prepared.train, *prepared.test, *prepared.evaluation):
        digest.update(repr((task.name, task.classes)).encode())
        digest.update(task.x.numpy().tobytes() + task.y.numpy().tobytes())
    for value in model.learner.state_dict().values():
        digest.update(value.cpu().numpy().tobytes())
    return digest.hexdigest()


def split_fingerprint(prepared: Prepared) -> str:
    """Hash the held-out targets, by which runs are known to be comparable."""
    digest = hashlib.sha256()
    for task in sorted(prepared.test, key=lambda task: task.name):
        digest.update(repr(task.name).encode() + task.y.numpy().tobytes())
    return digest.hexdigest()


def open_curriculum(config: dict[str, Any], prepared: Prepared) -> Curriculum:
    """Make the curriculum. A target that was set aside for evaluation still shows its probe."""
    curriculum = create("curriculum", config["curriculum"])
    if isinstance(curriculum, TargetedInfoMax):
        aside: dict[Any, Task] = {task.name: task for task in prepared.evaluation}
        curriculum.targets = [aside.get(target, target) for target in curriculum.targets]
    return curriculum


def warn_of_known_tasks(model: Model, tasks: list[Task]) -> None:
    """Say which tasks the model has met, as it cannot tell old rows from new."""
    if known := [task.name for task in tasks if task.name in model.learner]:
        warnings.warn(
            f"The model already knows {len(known):,} of these tasks ({listing(known, 4)}). Their "
            "rows are taken as new, so any that it has learned would count twice.",
            InputWarning,
            stacklevel=1,
        )
