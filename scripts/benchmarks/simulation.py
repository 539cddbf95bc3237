"""EWA-LL on its paper's simulation, on longer streams and on wider ones."""

import numpy as np

from scripts.benchmarks.protocol import print_table
from torch_lifelong.data.synthetic import dictionary
from torch_lifelong.heads import Head, OnlineGradient, OnlineRidge
from torch_lifelong.learners import EWALL
from torch_lifelong.representations import Dictionary
from torch_lifelong.studies.dictionary import row_losses


def losses(title: str, head: Head, seeds: int, chains: bool, **sizes: int) -> list[list[str]]:
    """Return each method's summed loss, as a mean over seeds."""
    runs = [row_losses(dictionary(seed=seed, **sizes), head, seed, chains) for seed in range(seeds)]
    means = {name: np.mean([run[name].sum() for run in runs]) for name in runs[0]}
    return [
        [title, name, f"{mean:,.0f}", f"{mean / means['oracle']:.3f}"]
        for name, mean in means.items()
    ]


def replayed(seed: int) -> list[float]:
    """Count the rows replayed by task 150 and by task 1,500."""
    learner, counts = EWALL(Dictionary(2), OnlineGradient(0.1), seed=seed), []
    for task in dictionary(n_tasks=1500, seed=seed).tasks():
        learner.learn(task)
        counts.append(float(learner.committee.cloud.value.replayed))
    return [counts[149], counts[-1]]


def main() -> None:
    """Print the tables."""
    header = ["stream and head", "method", "summed loss", "over the oracle's"]
    rows = losses("paper, gradient", OnlineGradient(0.1), 10, chains=True)
    rows += losses("paper, ridge", OnlineRidge(0.03, noise=0.01), 10, chains=False)
    wide = {"n_tasks": 1000, "n_features": 50, "n_components": 5}
    print_table(
        header, rows + losses("wide, gradient", OnlineGradient(0.03), 1, chains=False, **wide)
    )
    short, long = np.mean([replayed(seed) for seed in range(10)], 0)
    counts = [f"{short:,.0f}", f"{long:,.0f}", f"{long / short:.1f}"]
    print_table(["rows replayed by task 150", "by task 1,500", "ratio"], [counts])
