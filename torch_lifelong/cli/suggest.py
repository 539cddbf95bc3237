"""``lifelong-suggest``: rank candidate tasks for a saved model."""

import pandas as pd
from omegaconf import DictConfig

from torch_lifelong.cli.config import create, plain
from torch_lifelong.cli.data import output_table, saved_model
from torch_lifelong.cli.stream import read_rows
from torch_lifelong.curricula import TargetedInfoMax
from torch_lifelong.curricula.active import Selector
from torch_lifelong.data.write import write_table
from torch_lifelong.errors import InputError, listing, warn
from torch_lifelong.report import text

SHOWN = 10


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    data, out = config["data"], output_table(config)
    selector = create("curriculum", config["curriculum"])
    if not isinstance(selector, Selector):
        raise InputError("Choose a curriculum that scores tasks, such as infomax or diversity.")
    model = saved_model(config)
    if not model.learner.names:
        raise InputError("The model has learned nothing yet.")
    tasks = model.tasks(read_rows(model, data, labelled=True))
    selector.start(model.learner, tasks)
    targets = selector.targets if isinstance(selector, TargetedInfoMax) else []
    indices = [index for index, task in enumerate(tasks) if task.name not in targets]
    if not indices:
        raise InputError("Every task in the table is a target, so there is no candidate.")
    if known := [tasks[index].name for index in indices if tasks[index].name in model.learner]:
        warn(
            f"The model already knows {len(known):,} of these tasks ({listing(known, 4)}). Their "
            "rows are taken as new, so any that it has learned would count twice."
        )
    rows = [(tasks[index].name, score) for index, score in selector.ranking(model.learner, indices)]
    if len(rows) > 1 and rows[0][1] == rows[-1][1]:
        warn("All candidates tie: show more rows of each.")
    write_table(pd.DataFrame(rows, columns=["task", "score"]), out)
    shown = [[repr(name), text.number(score)] for name, score in rows[:SHOWN]]
    print(text.aligned([["task", "score"], *shown]))
    print(f"Candidates ranked: {len(rows):,}, in {out}")
