"""The tasks that curricula save the default learner on frozen features."""

from collections.abc import Callable

import numpy as np

from scripts.benchmarks.feature_streams import Classes, Stream, features_folder
from scripts.benchmarks.protocol import print_table
from torch_lifelong import Task, curricula
from torch_lifelong.curricula.stream import TaskStream
from torch_lifelong.learners import Auto
from torch_lifelong.metrics.comparison import Curves, saving_estimates
from torch_lifelong.metrics.curve import Evaluation, defined_mean

POOL, SEEDS = 100, range(10)
STEPS = np.array([2, 5, 10, 16, 25, 36, 50, 70, POOL])
Maker = Callable[[int, Task], curricula.Curriculum]
CONTROL: dict[str, Maker] = {"second random": lambda seed, _: curricula.Random(seed + 1_000_000)}
GENERAL: dict[str, Maker] = {
    "`variance`": lambda seed, _: curricula.VarianceReduction(seed=seed),
    "`infomax`": lambda seed, _: curricula.InfoMax(seed=seed),
    "`diversity`": lambda seed, _: curricula.Diversity(seed=seed),
}
TARGETED: dict[str, Maker] = {
    "`targeted_infomax`": lambda seed, aim: curricula.TargetedInfoMax([aim], seed=seed),
    "the same, all rows shown": lambda seed, aim: curricula.TargetedInfoMax([aim], None, seed),
}


def curve(stream: Stream, make: Maker, seed: int) -> list[float]:
    """Learn the pool in a curriculum's order, and score the other tasks under a fresh fit."""
    learner, scores = Auto(), []
    evaluation = Evaluation(learner, stream.train[POOL:], stream.test[POOL:])
    tasks = TaskStream(learner, stream.train[:POOL]).start(make(seed, stream.train[POOL]))
    for count, _ in enumerate(tasks, 1):
        if count in STEPS:
            learner.consolidate()
            scores.append(defined_mean(evaluation.scores()))
    return scores


def savings(make_stream: Callable[[int], Stream], makers: dict[str, Maker]) -> list[str]:
    """Return each curriculum's saving on random order, in percent, with its interval."""
    made = list(map(make_stream, SEEDS))

    def curves(make: Maker) -> Curves:
        quality = np.array([curve(stream, make, seed) for seed, stream in enumerate(made)])
        return Curves(quality, np.tile(STEPS, (len(made), 1)))

    random = curves(lambda seed, _: curricula.Random(seed))
    estimates = (saving_estimates(STEPS, curves(make), random, 4)[0] for make in makers.values())
    return ["{:.0f} ({:.0f} to {:.0f})".format(*(100 * v for v in each)) for each in estimates]


def main() -> None:
    """Print the tables."""
    sources = {
        name: Classes.read(features_folder() / f"{file}.npz")
        for name, file in (("CIFAR-100", "cifar100"), ("CLINC150", "clinc150"))
    }
    makers = GENERAL | CONTROL
    rows = [
        [f"{name}, recurring", *savings(lambda seed, c=classes: c.recurring(seed), makers)]
        for name, classes in sources.items()
    ]
    print_table(["% of tasks saved", *makers], rows)
    makers, sizes = TARGETED | CONTROL, {"n_tasks": POOL + 1, "n_scored": 500}
    rows = [
        [f"{name}, tastes", *savings(lambda seed, c=classes: c.tastes(seed, **sizes), makers)]
        for name, classes in sources.items()
    ]
    print_table(["% saved for one target task", *makers], rows)
