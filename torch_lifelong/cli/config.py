"""From Hydra's config to plain values and objects."""

from collections.abc import Iterable
from typing import Any, cast

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from torch_lifelong.errors import InputError, require
from torch_lifelong.learners import Learner

# Keys at the top of the config that a learner takes by interpolation.
PARTS = ("representation", "head")


def plain(config: DictConfig) -> dict[str, Any]:
    """Resolve a config, and refuse it if a required key is missing."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def create(key: str, settings: Any, **more: Any) -> Any:
    """Build the object that the config describes under ``key``."""
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise InputError(f"{key} must be one of the choices that --help lists, not {settings!r}.")
    try:
        return instantiate(settings, _convert_="all", **more)
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            str(cause) if isinstance(cause, InputError) else f"{key}: {cause}"
        ) from error


def create_learner(config: dict[str, Any]) -> Learner[Any]:
    """Build the learner, and refuse a setting that it does not support."""
    learner = create("learner", config["learner"])
    require(isinstance(learner, Learner), "learner", learner, "a Learner")
    learner.check_setting(config["setting"])
    return learner


def key_of(override: str) -> str:
    """Return the key that a command-line override sets."""
    return override.lstrip("+~").split("=")[0]


def refuse_idle_parts(config: DictConfig, overrides: Iterable[str]) -> None:
    """Refuse a head or the like that the learner would silently ignore."""
    for part in sorted({key_of(each).split(".")[0] for each in overrides} & set(PARTS)):
        if f"${{{part}" not in OmegaConf.to_yaml(config.learner):
            learner = str(config.learner.get("_target_")).rpartition(".")[2]
            raise InputError(f"{learner} takes no {part}; learner=ewa_ll does.")
