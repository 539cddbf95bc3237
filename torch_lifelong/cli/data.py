"""From the config to a model, and to what a run checks before it starts."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_lifelong.cli.config import create, create_extractor, create_learner
from torch_lifelong.cli.stream import ENCODING_KEYS, MODEL_KEYS
from torch_lifelong.core.task import Task
from torch_lifelong.curricula import Curriculum, TargetedInfoMax
from torch_lifelong.data.read import JSON, WORKBOOK, matching_files
from torch_lifelong.errors import InputError, InputWarning, listing
from torch_lifelong.extractors import Extraction
from torch_lifelong.model import Model, load, serialization
from torch_lifelong.model.serialization import model_file
from torch_lifelong.runs.data import Splits
from torch_lifelong.utils.limits import Limits


def open_model(config: dict[str, Any]) -> Model:
    """Make a new model, or load the one to go on from."""
    data = config["data"]
    _check_order(config)
    if config["model"] is not None:
        return saved_model(config)
    if "encoding" in data and not str(data["path"]).lower().endswith(".npz"):
        for key in ("task", "target") if data["ways"] is None else ("target",):
            if data[key] is None:
                raise InputError(
                    f"data.{key} is required: name the {key} column, as in data.{key}=..."
                )
    settings = {key: data[key] for key in MODEL_KEYS if data[key] is not None}
    model = Model(
        create_learner(config),
        extractor=create_extractor(config),
        extraction=Extraction(**config["extraction"]),
        limits=Limits(**config["limits"]),
        **settings,
    )
    # If they cannot be saved, say so before the work.
    serialization.get_config([model.learner, model.extractor])
    return model


def _check_order(config: dict[str, Any]) -> None:
    data = config["data"]
    about_tasks = {
        "curriculum": not str(config["curriculum"].get("_target_")).endswith(".Given"),
        "budget": any(config.get("budget", {}).values()),
        "matrix": config.get("matrix"),
        "data.evaluation.path": data["evaluation"]["path"],
        "data.bandit": data["bandit"],
    }
    if data["order"] == "rows" and (key := next(filter(about_tasks.get, about_tasks), None)):
        raise InputError(f"{key} needs whole tasks, so it does not go with data.order=rows.")
    passive = str(config["curriculum"].get("_target_")).endswith((".Given", ".Random", ".Largest"))
    if data["bandit"] and not passive:
        raise InputError("This curriculum reads labels, which a bandit does not show.")
    if data["bandit"] and "seeds" in config:
        raise InputError("Bandits are for lifelong-train, which compares them with a fresh start.")


def saved_model(config: dict[str, Any]) -> Model:
    """Load a model. Only the names of its task, target and input columns may change."""
    data = config["data"]
    model = load(str(config["model"]), trust=config["trust"] is True)
    asked = Model(model.learner, **{key: data[key] for key in ENCODING_KEYS if data.get(key)})
    for key in ENCODING_KEYS:
        known = [getattr(model.columns, key)]
        if model.encoding and key == "kind":
            known.append(model.encoding.target.kind)
        if data.get(key) and getattr(asked.columns, key) not in known:
            raise InputError(f"data.{key} cannot change: the saved model has its own encoding.")
    model.decimal, model.dates = data["decimal"], data["dates"]
    model.extraction, model.limits = Extraction(**config["extraction"]), Limits(**config["limits"])
    names = {
        key: str(data[key]) for key in ("task", "target", "input") if data.get(key) is not None
    }
    model.columns = replace(model.columns, **names)  # type: ignore[arg-type]
    if encoding := model.encoding:
        if "input" in names and not encoding.input:
            raise InputError("data.input cannot be set: the saved model has no input column.")
        raw = encoding.input and replace(
            encoding.input, name=names.get("input", encoding.input.name)
        )
        target = replace(encoding.target, name=model.columns.target)
        model.encoding = replace(encoding, target=target, input=raw)
    return model


def output_table(config: dict[str, Any]) -> Path:
    """Return ``out``, unless writing a table there would destroy the input or a model."""
    out = Path(str(config["out"])).expanduser()
    sources = (*matching_files(config["data"]["path"]), model_file(str(config["model"])))
    if out.is_dir() or out.suffix == ".pt" or out.resolve() in [path.resolve() for path in sources]:
        raise InputError(f"out must name a new table, such as results.csv, not {str(out)!r}.")
    if out.suffix.lower() in (*JSON, *WORKBOOK):
        raise InputError(f"Results are written as .csv or .parquet, not as {out.suffix}.")
    return out


def source_name(data: dict[str, Any], choice: str) -> str:
    """Name the data for a heading."""
    return Path(str(data["path"])).name if "path" in data else choice


def open_curriculum(config: dict[str, Any], prepared: Splits) -> Curriculum:
    """Make the curriculum. A target that was set aside for evaluation still shows its probe."""
    curriculum = create("curriculum", config["curriculum"])
    if isinstance(curriculum, TargetedInfoMax):
        aside: dict[Any, Task] = {task.name: task for task in prepared.evaluation}
        curriculum.targets = [aside.get(target, target) for target in curriculum.targets]
    return curriculum


def warn_of_known_tasks(model: Model, tasks: list[Task]) -> None:
    """Say which tasks the model has met, as it cannot tell old rows from new."""
    if known := dict.fromkeys(task.name for task in tasks if task.name in model.learner):
        warnings.warn(
            f"The model already knows {len(known):,} of these tasks ({listing(known, 4)}). Their "
            "rows are taken as new, so any that it has learned would count twice.",
            InputWarning,
            stacklevel=1,
        )
