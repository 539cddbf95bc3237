"""From the entries of a comparison to a resolved config for each entry and seed."""

import shlex
from typing import Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import OmegaConf

from torch_lifelong.cli.config import key_of, plain, refuse_idle_parts
from torch_lifelong.cli.trials import Configs
from torch_lifelong.errors import InputError, require, require_count


def listed(config: dict[str, Any], key: str) -> list[str]:
    """Return the entries under a key."""
    entries = [config[key]] if isinstance(config[key], str) else config[key]
    valid = isinstance(entries, list) and all(isinstance(e, str) and e.strip() for e in entries)
    require(valid and bool(entries), key, entries, "a list of names, as in [a,b]")
    return entries


def overrides(group: str, entry: str) -> list[str]:
    """Read an entry: a name, and then any overrides of its own."""
    name, *more = shlex.split(entry)
    if any(key_of(each).split(".")[0] in ("data", "seed") for each in more):
        raise InputError(f"Entry {entry!r} may not change the data or the seed.")
    return [f"{group}={name}", *more]


def compose_jobs(config: dict[str, Any], entries: dict[str, list[str]]) -> list[Configs]:
    """Compose each entry once, on top of the command line, and resolve it for each seed."""
    require_count("seeds", config["seeds"])
    require_count("seed", config["seed"], least=0)
    require_count("jobs", config["jobs"])
    if config["model"] is not None:
        raise InputError("A comparison starts every learner afresh, and so takes no model.")
    typed = list(HydraConfig.get().overrides.task)
    for key in map(key_of, typed if config["curricula"] else ()):
        if key == "learners" or key.split(".")[0] == "curriculum":
            raise InputError(
                f"{key} has no effect beside curricula. Set the one learner in learner=, the "
                "probe in probe=, and the number of targets in n_targets=."
            )
    jobs: list[Configs] = [{} for _ in range(config["seeds"])]
    for name, own in entries.items():
        group = own[0].split("=")[0]
        shared = [each for each in typed if not each.startswith(f"{group}=")]
        try:
            composed = compose("compare", shared + own)
        except HydraException as error:
            raise InputError(
                f"Entry {name!r}: {str(error).split('Config search path')[0].strip()}"
            ) from error
        refuse_idle_parts(composed, own)
        if "probe" in composed.curriculum and "curriculum.probe" not in map(key_of, shared + own):
            composed.curriculum.probe = config["probe"]
        if "targets" in list(composed.curriculum) and group == "curriculum":
            composed.curriculum.targets = ["drawn for each seed"]
        for offset, job in enumerate(jobs):
            job[name] = plain(OmegaConf.merge(composed, {"seed": config["seed"] + offset}))  # type: ignore[arg-type]
    return jobs
