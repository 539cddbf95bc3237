"""What the Lightning loop and the commands add."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from scripts.benchmarks.protocol import composed, print_table, seconds, spread
from torch_lifelong import Model
from torch_lifelong.cli.config import create, create_learner
from torch_lifelong.data import synthetic
from torch_lifelong.learners import Hierarchical
from torch_lifelong.runs.data import Splits
from torch_lifelong.runs.devices import Hardware, TrainerSettings, threads
from torch_lifelong.runs.fit import fit
from torch_lifelong.runs.options import Options
from torch_lifelong.testing.fixtures import taught


def row(
    name: str, ours: Callable[[], object], other: Callable[[], object], turns: int
) -> list[str]:
    """Time both in turns."""
    first, second = np.array([(seconds(ours), seconds(other)) for _ in range(turns)]).T
    return [name, f"{np.median(first):.2f}", f"{np.median(second):.2f}", spread(first / second, 2)]


def loop_row(learner: str) -> list[str]:
    """Run 2,000 tasks as ``lifelong-train`` does, with nothing held out to score."""
    config, tasks = (
        composed(f"learner={learner}"),
        synthetic.dictionary(n_tasks=2000, n_rows=20).tasks(),
    )
    loggers = [partial(create, "logger", each) for each in config["logger"].values()]
    trainer = TrainerSettings(Hardware([torch.device("cpu")], 1), loggers)

    def looped(count: int | None = None) -> None:
        with TemporaryDirectory() as folder:
            data = Splits(tasks[:count], [], [])
            fit(create_learner(config), data, Path(folder), trainer, Options(), config)

    looped(3)
    name = f"the loop with `{learner}`, against a bare one"
    with threads(1):
        return row(name, looped, lambda: taught(create_learner(config), tasks), 3)


def python(arguments: str, folder: str) -> Callable[[], object]:
    """Return a call of a fresh interpreter."""
    command = [sys.executable, *arguments.split()]
    return lambda: subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    """Print the table."""
    rows = [loop_row("hierarchical"), loop_row("ella")]
    with TemporaryDirectory() as folder:
        table = synthetic.dictionary(n_tasks=20, n_rows=10).table()
        table.to_csv(Path(folder, "t.csv"), index=False)
        Model(Hierarchical()).learn(table).save(folder)
        importing = python("-c __import__('torch')", folder)
        for name, arguments in {
            "`lifelong-train --help`": "train --help",
            "`lifelong-predict` on 200 rows": "predict model=. data.path=t.csv out=p.csv",
        }.items():
            ours = python(f"-m torch_lifelong {arguments}", folder)
            rows.append(row(f"{name}, against `import torch`", ours, importing, 7))
    print_table(["", "ours, s", "the other, s", "ratio"], rows)
