"""``lifelong-compare``: learners or curricula over seeds, on the same splits."""

import json
import multiprocessing
import shlex
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from torch_lifelong.cli.config import create, plain
from torch_lifelong.cli.folder import SUMMARY, claimed, output_folder
from torch_lifelong.cli.sweeps import read_sweep
from torch_lifelong.cli.trials import Configs, prepared, try_curricula, try_learners
from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.metrics.scores import MEASURES
from torch_lifelong.report import comparison, text
from torch_lifelong.report.page import render
from torch_lifelong.report.sections import Section
from torch_lifelong.storage import write_text
from torch_lifelong.tasks.files import write_table

Result = TypeVar("Result")
# Random order is the yardstick. A second one, and largest first, show what a saving is worth.
YARDSTICK = "random"
CONTROLS = {"largest first": "largest", "second random": "random"}


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    folder = output_folder(config["out"])
    if config["runs"] is not None:
        work = _sweep(Path(str(config["runs"])).expanduser())
    else:
        work = _curricula(config) if config["curricula"] else _learners(config)
    if (folder / SUMMARY).exists() and config["overwrite"] is not True:
        raise InputError(f"{str(folder)!r} holds results. Choose another out=, or overwrite=true.")
    with claimed(folder, config | {"fingerprint": None}):
        sections, table = work()
        write_table(table, folder / "scores.csv")
        write_text(folder / "report.html", render("comparison.html", sections=sections))
        figures = {section.key: section.figures for section in sections}
        write_text(folder / SUMMARY, json.dumps(figures, indent=2, allow_nan=False) + "\n")
    for section in sections:
        print("\n".join(["", section.title, text.aligned(section.table), *section.lines]))
    print(f"\nreport.html: {folder}")


Work = Callable[[], tuple[list[Section], pd.DataFrame]]


def _sweep(folder: Path) -> Work:
    scores, kind, validation = read_sweep(folder)
    section = comparison.differences(scores, MEASURES[kind], validation)  # type: ignore[index]
    table = (
        scores.rename_axis("seed").reset_index().melt("seed", var_name="entry", value_name="score")
    )
    return lambda: ([section], table)


def _learners(config: dict[str, Any]) -> Work:
    jobs = _jobs(
        config, {entry: _overrides("learner", entry) for entry in _entries(config, "learners")}
    )
    measure = _check(jobs[0])

    def work() -> tuple[list[Section], pd.DataFrame]:
        table = pd.DataFrame(
            {"seed": config["seed"] + offset, "entry": name, **outcome._asdict()}
            for offset, outcomes in enumerate(_run_all(try_learners, jobs, config["jobs"]))
            for name, outcome in outcomes.items()
        )
        scores = table.pivot(index="seed", columns="entry", values="score")[list(jobs[0])]
        costs = table.groupby("entry")[["seconds", "n_bytes"]].median()
        return [comparison.differences(scores, measure, config["data"]["validate"], costs)], table

    return work


def _curricula(config: dict[str, Any]) -> Work:
    require_count("n_targets", config["n_targets"], least=0)
    share = [] if config["data"]["evaluation_fraction"] else ["data.evaluation_fraction=0.5"]
    entries = [YARDSTICK, *_entries(config, "curricula")]
    named = {entry: entry for entry in entries} | CONTROLS
    jobs = _jobs(
        config, {name: _overrides("curriculum", entry) + share for name, entry in named.items()}
    )
    for job in jobs:
        job["second random"]["curriculum"]["seed"] += 1_000_000
    targeted = [name for name, each in jobs[0].items() if "targets" in each["curriculum"]]
    if targeted and not config["n_targets"]:
        raise InputError(f"{targeted[0]} needs n_targets, the number of target tasks to draw.")
    measure = _check(jobs[0])

    def work() -> tuple[list[Section], pd.DataFrame]:
        results = _run_all(try_curricula, jobs, config["jobs"])
        table = pd.concat(
            pd.DataFrame({"seed": config["seed"] + offset, "entry": name, **trace._asdict()})
            for offset, traces in enumerate(results)
            for name, trace in traces.items()
        ).rename(columns={"steps": "tasks", "scores": "score", "target_scores": "target_score"})
        general = table[~table["entry"].isin(targeted)]
        sections = [comparison.savings(general, "score", measure, config["published"])]
        if config["n_targets"]:
            sections.append(
                comparison.savings(table, "target_score", measure, config["published_targeted"])
            )
        return sections, table

    return work


def _entries(config: dict[str, Any], key: str) -> list[str]:
    entries = [config[key]] if isinstance(config[key], str) else config[key]
    valid = isinstance(entries, list) and all(isinstance(e, str) and e.strip() for e in entries)
    require(valid and bool(entries), key, entries, "a list of names, as in [a,b]")
    return entries


def _overrides(group: str, entry: str) -> list[str]:
    """Read an entry: a name, and then any overrides of its own."""
    name, *more = shlex.split(entry)
    if any(each.split("=")[0].split(".")[0] in ("data", "seed") for each in more):
        raise InputError(f"Entry {entry!r} may not change the data or the seed.")
    return [f"{group}={name}", *more]


def _jobs(config: dict[str, Any], entries: dict[str, list[str]]) -> list[Configs]:
    """Compose each entry once, on top of the command line, and resolve it for each seed."""
    require_count("seeds", config["seeds"])
    require_count("jobs", config["jobs"])
    if config["model"] is not None:
        raise InputError("A comparison starts every learner afresh, and so takes no model.")
    typed = list(HydraConfig.get().overrides.task)
    jobs: list[Configs] = [{} for _ in range(config["seeds"])]
    for name, own in entries.items():
        group = own[0].split("=")[0]
        shared = [each for each in typed if not each.startswith(f"{group}=")]
        if group == "curriculum":  # an order that shows no probe has no such key to set
            shared = [each for each in shared if not each.startswith("curriculum.")]
        try:
            composed = compose("compare", shared + own)
        except HydraException as error:
            raise InputError(
                f"Entry {name!r}: {str(error).split('Config search path')[0].strip()}"
            ) from error
        if "probe" in composed.curriculum and not any("curriculum.probe=" in each for each in own):
            composed.curriculum.probe = config["probe"]
        if "targets" in list(composed.curriculum) and group == "curriculum":
            composed.curriculum.targets = ["drawn for each seed"]
        for offset, job in enumerate(jobs):
            job[name] = plain(OmegaConf.merge(composed, {"seed": config["seed"] + offset}))  # type: ignore[arg-type]
    return jobs


def _check(configs: Configs) -> Any:
    """Refuse bad data, or any pair that will not do, before the work; return the measure."""
    data = prepared(next(iter(configs.values())))
    for config in configs.values():
        learner, settings = create("learner", config["learner"]), config["curriculum"]
        learner.check_kind(data.train[0].kind)
        drawn = (
            {"targets": [data.train[0].name]} if data.evaluation and "targets" in settings else {}
        )
        create("curriculum", settings, **drawn).check(learner, data.train)
    return MEASURES[data.train[0].kind]


def _run_all(
    trial: Callable[[Configs], Result], jobs: list[Configs], processes: int
) -> list[Result]:
    with ExitStack() as stack:
        results = map(trial, jobs)
        if processes > 1:
            pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(trial, jobs)  # type: ignore[assignment]
        return list(tqdm(results, "Comparing", len(jobs), unit="seed", disable=None))
