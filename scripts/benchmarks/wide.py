"""200 tasks of 100 rows and 2,048 features: time, state and the process's peak memory."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from scripts.benchmarks.protocol import configured, print_table, seconds
from torch_lifelong import Task

WIDTH, N_ATOMS = 2048, 32


def row(learner_key: str, n_classes: int) -> list[str]:
    """Learn tasks that are drawn as they arrive, from one subspace."""
    learner, random = configured(*f"learner={learner_key}".split())(), np.random.default_rng(0)
    atoms, total = random.normal(size=(WIDTH, N_ATOMS)), 0.0
    for name in range(200):
        x = random.normal(size=(100, WIDTH))
        y = x @ atoms @ random.normal(size=(N_ATOMS, max(n_classes, 1)))
        task = Task(str(name), x, y.argmax(1), "multiclass") if n_classes else Task(str(name), x, y)
        total += seconds(learner.learn, task)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # as Linux counts it
    size = sum(value.nbytes for value in learner.state_dict().values())
    kind = f"{n_classes} classes" if n_classes else "regression"
    return [f"`{learner_key}`", kind, f"{total:.0f}", f"{size / 1e6:.0f}", f"{peak / 1e9:.2f}"]


def main() -> None:
    """Print the table, each row from a process of its own."""
    learners = 2 * [f"ella learner.n_components={N_ATOMS}"] + ["hierarchical"]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        header = ["`learner=`", "tasks", "seconds", "state, MB", "peak, GB"]
        print_table(header, pool.map(row, learners, [0, 5, 5]))
