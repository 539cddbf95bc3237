"""``lifelong-compare``: learners or curricula over seeds, on the same splits."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from tqdm import tqdm

from torch_lifelong.cli.config import create, plain
from torch_lifelong.cli.data import source_name
from torch_lifelong.cli.entries import compose_jobs, listed, overrides
from torch_lifelong.cli.folder import SUMMARY, claimed, output_folder
from torch_lifelong.cli.sweeps import read_sweep
from torch_lifelong.cli.trials import Configs, opened, try_curricula, try_learners
from torch_lifelong.core.capabilities import JudgesCandidates
from torch_lifelong.data.write import write_table
from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.metrics.scores import MEASURES, Measure
from torch_lifelong.report import comparison, text
from torch_lifelong.report.page import render
from torch_lifelong.report.sections import Section
from torch_lifelong.runs.data import Splits
from torch_lifelong.utils.files import write_text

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
        source = config["runs"] or source_name(
            config["data"], HydraConfig.get().runtime.choices["data"]
        )
        page = render("comparison.html", sections=sections, source=Path(str(source)).name)
        write_text(folder / "report.html", page)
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
    jobs = compose_jobs(
        config, {entry: overrides("learner", entry) for entry in listed(config, "learners")}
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
    aside = config["data"]["evaluation"]["path"]
    share = (
        [] if config["data"]["evaluation_fraction"] or aside else ["data.evaluation_fraction=0.5"]
    )
    entries = [YARDSTICK, *listed(config, "curricula")]
    named = {entry: entry for entry in entries} | CONTROLS
    jobs = compose_jobs(
        config, {name: overrides("curriculum", entry) + share for name, entry in named.items()}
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
        table["warm_up"] = table["warm_up"].max()
        general = table[~table["entry"].isin(targeted)]
        sections = [comparison.savings(general, "score", measure, config["published"])]
        if config["n_targets"]:
            sections.append(
                comparison.savings(table, "target_score", measure, config["published_targeted"])
            )
        return sections, table

    return work


def _check(configs: Configs) -> Measure:
    """Refuse bad data, or any pair that will not do, before the work; return the measure."""
    for _, config, learner, data in opened(configs):
        settings = config["curriculum"]
        learner.check_kind(data.train[0].kind)
        drawn = (
            {"targets": [data.train[0].name]} if data.evaluation and "targets" in settings else {}
        )
        create("curriculum", settings, **drawn).check(learner, data.train)
        if config["curricula"]:
            _check_pool(
                data,
                learner.warm_up if isinstance(learner, JudgesCandidates) else 0,
                config["n_targets"],
            )
    return MEASURES[data.train[0].kind]


def _check_pool(data: Splits, warm_up: int, n_targets: int) -> None:
    if len(data.train) < warm_up + 2:
        raise InputError(f"The pool needs at least {warm_up + 2} tasks, and has {len(data.train)}.")
    most = len(data.evaluation)
    require(n_targets <= most, "n_targets", n_targets, f"at most the {most} evaluation tasks")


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
