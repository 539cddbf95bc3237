"""``lifelong-suggest``: choose the tasks or rows to label next."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torch_lifelong.cli.config import create, key_of, plain
from torch_lifelong.cli.data import joined, output_table, saved_model
from torch_lifelong.cli.rows import read_rows
from torch_lifelong.cli.stream import MODEL_KEYS
from torch_lifelong.curricula import TargetedInfoMax, VarianceReduction
from torch_lifelong.curricula.active import Selector
from torch_lifelong.data.io.write import write_table
from torch_lifelong.errors import InputError
from torch_lifelong.model import Model
from torch_lifelong.model.analysis.suggestions import labelled_rows
from torch_lifelong.notices import collecting_notices, warn
from torch_lifelong.report import text
from torch_lifelong.utils.limits import Limits

SHOWN = 10  # The most suggestions that are printed. The file has them all.
KEYS = ("level", "n", "targets", "cost", "budget")


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    out, curriculum = output_table(config), create("curriculum", config["curriculum"])
    if not isinstance(curriculum, Selector | VarianceReduction):
        raise InputError("Choose a curriculum that scores tasks, such as variance or infomax.")
    typed = {key_of(override).split(".")[0] for override in HydraConfig.get().overrides.task}
    choosing_keys = [key for key in KEYS if key in typed]
    is_ranking = isinstance(curriculum, Selector) and "curriculum" in typed
    if is_ranking and choosing_keys:
        raise InputError(
            f"{choosing_keys[0]} does not go with this curriculum. Leave the curriculum out."
        )
    model = _model(config)
    table = read_rows(model, config["data"], labelled=is_ranking)
    if isinstance(curriculum, VarianceReduction):
        config["targets"] = getattr(curriculum, "targets", config["targets"])
        config["cost"] = curriculum.cost or config["cost"]
    elif not (choosing_keys or is_ranking) and len(table):
        # If every task shows labels, all are listed; if every row does, they are ranked by those.
        rows = model.pipeline.read_unlabelled(table)
        shares = pd.Series(labelled_rows(model.pipeline, rows)).groupby(rows.groups.codes).mean()
        if shares.min() > 0:
            config["n"], is_ranking = len(shares), shares.max() == 1
    if is_ranking and isinstance(curriculum, Selector):
        _rank(model, table, curriculum, out)
    else:
        _choose(model, table, config, out)


def _model(config: dict[str, Any]) -> Model:
    if config["model"] is not None:
        return saved_model(config, needs_one_target=True)
    data = config["data"]
    if data["task"] is None or data["target"] is None:
        raise InputError(
            "model is required, as in model=...; with no model yet, name data.task and data.target."
        )
    settings = {key: data[key] for key in MODEL_KEYS if data.get(key) is not None}
    return Model(limits=Limits(**config["limits"]), **settings)


def _choose(model: Model, table: pd.DataFrame, config: dict[str, Any], out: Path) -> None:
    settings = {key: config[key] for key in KEYS}
    if isinstance(path := config["targets"], str) and Path(path).expanduser().is_file():
        output_table(config | {"data": {"path": path}})
        settings["targets"] = read_rows(model, config["data"] | {"path": path}, labelled=False)
    chosen = model.suggest(table, **settings)
    if config["level"] == "rows":
        write_table(joined(table.loc[chosen.index], chosen.drop(columns="task")), out)
    else:
        write_table(chosen, out)
    shown = [
        [repr(row["task"]), text.number(row["gain"]), f"{row['cost']:g}", f"{row['share']:.0%}"]
        for row in chosen[:SHOWN].to_dict("records")
    ]
    print(text.aligned([["task", "gain", "cost", "share"], *shown]))
    print(
        f"{config['level'].capitalize()} chosen: {len(chosen):,}, at a cost of "
        f"{chosen['cost'].sum():,.10g}, in {out}. Their labels should remove "
        f"{chosen['share'].iloc[-1]:.0%} of the model's uncertainty."
    )


def _rank(model: Model, table: pd.DataFrame, selector: Selector, out: Path) -> None:
    """Score each task alone, by its new labels. One that has none comes last, with no score."""
    if not model.learner.names:
        raise InputError("The model has learned nothing yet.")
    tasks = model.tasks(table)
    targets = selector.targets if isinstance(selector, TargetedInfoMax) else []
    names = [task.name for task in tasks if task.name not in targets]
    if not names:
        raise InputError("Every task in the table is a target, so there is no candidate.")
    if any(name in model.learner for name in names):  # Learned rows must not count twice.
        with collecting_notices():  # Reading the whole table gave these notices.
            new_rows = model.prepare(table)
            candidates = model.tasks(new_rows) if len(new_rows) else []
        tasks = [task for task in tasks if task.name in targets]
        tasks += [task for task in candidates if task.name not in targets]
    rows = []
    if indices := [index for index, task in enumerate(tasks) if task.name not in targets]:
        selector.start(model.learner, tasks)
        ranking = selector.ranking(model.learner, indices)
        rows = [(tasks[index].name, score) for index, score in ranking]
    if len(rows) > 1 and rows[0][1] == rows[-1][1]:
        warn("tied_candidates", "All candidates tie: show more rows of each.")
    scored = dict(rows)
    rows += [(name, math.nan) for name in names if name not in scored]
    write_table(pd.DataFrame(rows, columns=["task", "score"]), out)
    shown = [[repr(name), text.number(score)] for name, score in rows[:SHOWN]]
    print(text.aligned([["task", "score"], *shown]))
    print(f"Candidates ranked: {len(rows):,}, in {out}")
