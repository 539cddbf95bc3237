"""The memory that the default learner takes to learn and predict, as a table grows tenfold."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from scripts.benchmarks import linear
from scripts.benchmarks.protocol import print_table, seconds
from torch_lifelong import Model

SHAPES = ((2_000, 100), (20_000, 100), (2_000, 1_000))


def peak() -> float:
    """Return the process's greatest resident memory so far, in MB, as Linux counts it."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def row(shape: tuple[int, int]) -> list[str]:
    """Make a table, learn it and predict ten rows of each task."""
    Model(task="task", target="target").learn(linear.table(20, 20))  # which loads the libraries
    before, model = peak(), Model(task="task", target="target")
    learning = seconds(model.learn, linear.table(*shape))
    predicting = seconds(model.predict, linear.table(shape[0], 10, seed=1))
    added, n_rows = peak() - before, shape[0] * shape[1]
    figures = (
        f"{learning:.1f}",
        f"{predicting:.1f}",
        f"{added:,.0f}",
        f"{1e6 * added / n_rows:,.0f}",
    )
    return [f"{shape[0]:,}", f"{n_rows:,}", *figures]


def main() -> None:
    """Print the table, each row from a process of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        header = ["tasks", "rows", "learn, s", "predict, s", "peak added, MB", "bytes a row"]
        print_table(header, pool.map(row, SHAPES))
