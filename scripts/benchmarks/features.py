"""Eight streams on frozen features: the error over that of a ridge for each task, and CPU time."""

import time
from collections.abc import Callable

import numpy as np
from sklearn.linear_model import Ridge, RidgeClassifier

from scripts.benchmarks.feature_streams import Classes, Stream, features_folder, streams
from scripts.benchmarks.protocol import print_table, spread
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

SEEDS = range(5)
LEARNERS = {"`isolated`": Isolated, "`hierarchical`": Hierarchical, "`ella`": ELLA, "`auto`": Auto}


def unrelated() -> dict[str, Callable[[int], Stream]]:
    """Return streams whose tasks share nothing."""
    cifar, clinc = (Classes.read(features_folder() / f"{n}.npz") for n in ("cifar100", "clinc150"))
    return {
        "CIFAR-100, scrambled": lambda seed: cifar.recurring(seed, n_tasks=100).scrambled(seed),
        "CLINC150, scrambled": lambda seed: clinc.recurring(seed, n_tasks=100).scrambled(seed),
        "CIFAR-100, a taste each": lambda seed: cifar.tastes(seed, n_groups=200),
        "CLINC150, a taste each": lambda seed: clinc.tastes(seed, n_groups=200),
    }


def print_errors(by_name: dict[str, Callable[[int], Stream]]) -> None:
    """Print each learner's mean error over the seeds, divided by the ridge's."""
    rows, ratios = [], []
    for name, make in by_name.items():
        errors = [
            [stream.ridge_error(), *(stream.error_of(learner()) for learner in LEARNERS.values())]
            for stream in map(make, SEEDS)
        ]
        ridge, *others = np.mean(errors, 0)
        ratios.append(others / ridge)
        rows.append([name, f"{ridge:.3f}", *(f"{ratio:.2f}" for ratio in ratios[-1])])
    means = np.exp(np.log(ratios).mean(0))
    rows.append(["geometric mean", "", *(f"{mean:.2f}" for mean in means)])
    print_table(["stream", "error of the ridge", *LEARNERS], rows)


def with_scikit_learn(stream: Stream) -> None:
    """Fit a linear model to each task, and predict its test rows."""
    for train, test in zip(*stream, strict=True):
        model = Ridge() if train.kind == "regression" else RidgeClassifier()
        model.fit(train.x.numpy(), train.y.numpy()).predict(test.x.numpy())


def print_times() -> None:
    """Time learning and predicting all eight streams, with the two sides taking turns."""
    times = np.zeros((len(SEEDS), 2))
    for seed in SEEDS:
        for stream in (make(seed) for make in streams().values()):
            for side, work in enumerate([lambda s: s.error_of(Auto()), with_scikit_learn]):
                start = time.process_time()
                work(stream)
                times[seed, side] += time.process_time() - start
    ratios = times[:, 0] / times[:, 1]
    cells = [f"{seconds:.1f}" for seconds in np.median(times, 0)]
    print_table(["`auto`, CPU seconds", "scikit-learn", "ratio"], [[*cells, spread(ratios)]])


def main() -> None:
    """Print the tables."""
    print_errors(streams())
    print_errors(unrelated())
    print_times()
