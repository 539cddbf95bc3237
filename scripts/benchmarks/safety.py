"""Where sharing can hurt: the default, the portfolio and its members, over each task alone."""

import numpy as np

from scripts.benchmarks.protocol import final_score, print_table
from torch_lifelong.data.synthetic import irregular
from torch_lifelong.learners import Auto, Portfolio
from torch_lifelong.testing.fixtures import taught


def row(trouble: str) -> list[str]:
    """Learn half of each task's 30 rows, on seeds 0 to 4."""
    errors = []
    for seed in range(5):
        tasks = irregular(trouble=trouble, seed=seed).tasks()
        learners = [Auto(), portfolio := Portfolio(seed=seed)]
        for learner in learners:
            taught(learner, [task[:15] for task in tasks])
        tests = [task[15:] for task in tasks]
        errors.append(
            [final_score(each, tests) for each in (*learners, *portfolio.members.values())]
        )
    means = np.mean(errors, axis=0)
    return [trouble, *(f"{error / means[2]:.3f}" for error in means)]


def main() -> None:
    """Print the table."""
    header = ["`data.trouble`", "auto", "portfolio", *Portfolio().members]
    print_table(header, map(row, ("unrelated", "changing", "corrupted")))
