"""ELLA's whole step, against a dense update of the basis alone."""

import numpy as np

from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong.data import synthetic
from torch_lifelong.learners import ELLA


def dense_update(matrix: np.ndarray, target: np.ndarray, code: np.ndarray, x: np.ndarray) -> float:
    """Time ``A += ss' kron D; L = (A/T + lambda I)^-1 b/T`` in float64, given ``D`` and ``s``."""
    curvature = x.T @ x / len(x)

    def update() -> None:
        np.add(matrix, np.kron(np.outer(code, code), curvature), out=matrix)
        np.linalg.solve(matrix / 30 + 0.01 * np.eye(len(matrix)), target / 30)

    return seconds(update)


def row(d: int, k: int) -> list[str]:
    """Measure both, side by side, on five streams."""
    ours, dense = [], []
    for seed in range(5):
        stream = synthetic.dictionary(n_tasks=4 * k, n_features=d, n_components=k, seed=seed)
        learner = ELLA(k)
        ours.append(np.mean([seconds(learner.learn, task) for task in stream.tasks()][2 * k :]))
        matrix, target = np.eye(d * k), np.ones(d * k)
        # The dense time does not depend on the task, so a few large ones are enough.
        tasks = list(zip(stream.codes, stream.x, strict=True))[: 1 if d * k > 2000 else 2 * k]
        dense.append(np.mean([dense_update(matrix, target, *task) for task in tasks]))
    ratio = spread(np.divide(dense, ours), 2 if d < 100 else 0)
    return [f"({d}, {k})", f"{np.median(ours) * 1e3:,.1f}", f"{np.median(dense) * 1e3:,.1f}", ratio]


def main() -> None:
    """Print the table."""
    rows = (row(d, k) for d, k in [(28, 5), (128, 10), (384, 16)])
    print_table(["(d, k)", "`learn`, ms", "dense update, ms", "times faster"], rows)
