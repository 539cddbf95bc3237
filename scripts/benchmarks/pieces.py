"""The default learner as a stream: a table in pieces, and one more task among many."""

import time
import warnings

import numpy as np
from scipy.stats import gmean

from scripts.benchmarks import panels
from scripts.benchmarks.protocol import print_table
from scripts.benchmarks.tables import learned, predictor
from torch_lifelong import Task
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputWarning
from torch_lifelong.learners import Auto, Hierarchical, Learner

PIECES, N_TASKS = 20, 10_000


def in_pieces(panel: panels.Panel, n_pieces: int = PIECES, first: int = 0) -> float:
    """Return the error on known tasks after learning in pieces, over that after one call."""
    models = learned(panel, n_pieces, first), learned(panel)
    many, one = (panel.error("test", predictor(each)(panel.part("test"))) for each in models)
    return many / one


def one_more(learner: Learner, tasks: list[Task]) -> float:
    """Return the mean CPU milliseconds to learn, consolidate and predict each task after 10,000."""
    learner.learn_many(tasks[:N_TASKS])
    start = time.process_time()
    for task in tasks[N_TASKS:]:
        learner.learn_many([task])
        learner.predict(task.name, task.x[:1])
    return 1000 * (time.process_time() - start) / (len(tasks) - N_TASKS)


def main() -> None:
    """Print the tables."""
    warnings.simplefilter("ignore", InputWarning)
    tasks = synthetic.dictionary(n_tasks=N_TASKS + 1000, n_rows=20, n_features=5).tasks()
    ours, linear = (one_more(make(), tasks) for make in (Auto, Hierarchical))
    print_table(
        ["`auto`, ms", "`hierarchical`, ms", "ratio"],
        [[f"{each:.1f}" for each in (ours, linear, ours / linear)]],
    )
    ratios = {panel.name: in_pieces(panel) for panel in panels.prepared()}
    worst = max(ratios, key=ratios.__getitem__)
    figures = [
        f"{gmean(list(ratios.values())):.3f}",
        f"{np.median(list(ratios.values())):.3f}",
        f"{ratios[worst]:.2f}, `{worst}`",
    ]
    print_table([f"in {PIECES} pieces, geometric mean", "median", "worst"], [figures])
