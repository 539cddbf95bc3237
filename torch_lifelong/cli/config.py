"""Conversion of Hydra's config into plain values and objects."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from torch_lifelong.errors import InputError, require
from torch_lifelong.learners import Learner
from torch_lifelong.utils.random import seeded

# Keys at the top of the config that a learner takes by interpolation.
PARTS = ("representation", "head", "strategy")


def plain(config: DictConfig) -> dict[str, Any]:
    """Resolve a config, and refuse it if a required key is missing."""
    return _blanks_to_none(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _blanks_to_none(value: Any) -> Any:
    """Replace each config that names no class, such as ``extractor=none``, with ``None``."""
    if not isinstance(value, dict):
        return value
    if value == {"_target_": None}:
        return None
    return {key: _blanks_to_none(item) for key, item in value.items()}


def create(key: str, settings: Any, **arguments: Any) -> Any:
    """Build the object that the config describes under ``key``."""
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise InputError(f"{key} must be one of the choices that --help lists, not {settings!r}.")
    try:
        return instantiate(settings, _convert_="all", **arguments)
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        nested_key = re.search(r"full_key: (\S+)", str(error))
        where = f"{key}.{nested_key[1]}" if nested_key else key
        if isinstance(cause, ImportError):
            raise InputError(
                f"{where}: {cause}\nTo import a module from the working folder, start the command "
                "with 'python -m torch_lifelong', as in 'python -m torch_lifelong train'."
            ) from error
        names_its_key = isinstance(cause, InputError) and not nested_key
        raise InputError(str(cause) if names_its_key else f"{where}: {cause}") from error


def create_learner(config: dict[str, Any]) -> Learner[Any]:
    """Build the learner, and refuse a setting that it does not support."""
    with seeded(config["seed"]):
        learner = create("learner", config["learner"])
    require(isinstance(learner, Learner), "learner", learner, "a Learner")
    learner.check_setting(config["setting"])
    return learner


def create_extractor(config: dict[str, Any]) -> nn.Module | None:
    """Build the frozen extractor, or return ``None`` if there is none or the learner holds it."""
    learner, settings = config["learner"], config["extractor"]
    if settings is None or (isinstance(learner, dict) and settings in learner.values()):
        return None
    with seeded(config["seed"]):
        return create("extractor", settings)


def task_names(key: str, value: Any) -> list[str]:
    """Return task names as text. Refuse a name that Hydra has changed, as from 1.10 to 1.1."""
    names = value if isinstance(value, list) else [value]
    typed = re.findall(r"[^\s=,\[\]]+", " ".join(HydraConfig.get().overrides.task))
    if not all(isinstance(name, str) or str(name) in typed for name in names):
        raise InputError(f"Quote a task name that looks like a number, as in \"{key}='1.10'\".")
    return list(map(str, names))


def job_folder(out: Any) -> Path:
    """Return the folder ``out`` or, during a sweep, this job's folder inside it."""
    from torch_lifelong.runs.folder import output_folder  # Only runs need what this loads.

    hydra = HydraConfig.get()
    return output_folder(hydra.runtime.output_dir if hydra.mode == RunMode.MULTIRUN else out)


def source_name(data: dict[str, Any]) -> str:
    """Return the name of the data's file or config, for the report's heading."""
    return Path(str(data.get("path", HydraConfig.get().runtime.choices["data"]))).name


def key_of(override: str) -> str:
    """Return the key that a command-line override sets."""
    return override.lstrip("+~").split("=")[0]


def asks_for_one_task(config: dict[str, Any], overrides: Iterable[str]) -> bool:
    """Tell whether ``data.task=null`` was typed. The config alone shows that as a key left out."""
    is_typed = "data.task" in map(key_of, overrides)
    return is_typed and config["data"]["task"] is None and config["model"] is None


def refuse_idle_parts(config: DictConfig, overrides: Iterable[str]) -> None:
    """Refuse a representation, head or strategy that the learner would silently ignore."""
    for part in sorted({key_of(override).split(".")[0] for override in overrides} & set(PARTS)):
        if not re.search(rf"\$\{{(oc.select:)?{part}", OmegaConf.to_yaml(config.learner)):
            learner = str(config.learner.get("_target_")).rpartition(".")[2]
            suitable = "continual" if part == "strategy" else "ewa_ll"
            raise InputError(f"{learner} takes no {part}. Leave it out, or set learner={suitable}.")
