"""``lifelong-predict`` on a few rows, against a process that only imports torch."""

import compileall
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import torch_lifelong
from scripts.benchmarks.protocol import print_table, spread

PREDICT = "-m torch_lifelong predict model=model.pt data.path=rows.csv out=predicted.csv"


def cpu_seconds(arguments: list[str], folder: str) -> float:
    """Run Python in a process of its own, and return its user and system time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    """Print the table."""
    compileall.compile_dir(Path(torch_lifelong.__file__).parent, quiet=1)
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(2000, 5)), columns=list("abcde"))
    table["task"], table["colour"] = np.arange(2000) % 50, random.choice(["red", "blue"], 2000)
    table["y"] = table["a"] + np.sin(2 * table["b"]) + table["task"] % 3 + table.pop("e")
    with TemporaryDirectory() as folder:
        torch_lifelong.Model().learn(table).save(Path(folder, "model.pt"))
        table[:200].drop(columns="y").to_csv(Path(folder, "rows.csv"), index=False)
        lines = PREDICT.split(), ["-c", "import torch"]
        ours, theirs = np.array([[cpu_seconds(line, folder) for line in lines] for _ in range(7)]).T
    figures = [spread(each, 2) for each in (ours, theirs, ours / theirs)]
    print_table(["`lifelong-predict`, s", "`import torch`, s", "ratio"], [figures])
