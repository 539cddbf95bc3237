"""2,000 tasks of 2,048 features under the default learner: the cost of a task, and the memory."""

import resource
import time

import numpy as np

from scripts.benchmarks.protocol import print_table
from torch_lifelong import Task
from torch_lifelong.learners import Auto

N_TASKS, WIDTH, N_CLASSES, WAYS, SHOTS = 2000, 2048, 300, 5, 4


def main() -> None:
    """Learn tasks that are drawn as they arrive, and predict each on arrival."""
    learner, random = Auto(), np.random.default_rng(0)
    means, y = 0.15 * random.normal(size=(N_CLASSES, WIDTH)), np.arange(2 * WAYS * SHOTS) % WAYS
    learning, predicting = np.zeros((2, N_TASKS))
    for number in range(N_TASKS):
        x = means[random.choice(N_CLASSES, WAYS, False)][y] + random.normal(size=(len(y), WIDTH))
        task = Task(str(number), x.astype(np.float32), y, "multiclass")
        start = time.process_time()
        solution = learner.learn(task[: WAYS * SHOTS])
        learning[number] = time.process_time() - start
        solution.predict(task.x[WAYS * SHOTS :])
        predicting[number] = time.process_time() - start
    learner.consolidate()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # as Linux counts it

    def row(label: str, seconds: np.ndarray, average: np.ufunc) -> list[str]:
        early, late = (1000 * average(seconds[end // 2 : end]) for end in (200, N_TASKS))
        return [label, f"{early:.1f}", f"{late:.1f}", f"{late / early:.2f}"]

    rows = [
        row("learning, mean", learning, np.mean),
        row("with a prediction, median", predicting, np.median),
        row("with a prediction, mean, which counts the refits", predicting, np.mean),
    ]
    print_table(["CPU ms for a task", "tasks 101 to 200", "tasks 1,001 to 2,000", "ratio"], rows)
    print_table(["peak memory, GB"], [[f"{peak / 1e9:.2f}"]])
