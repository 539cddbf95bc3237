"""Other libraries on the same splits, and the time of one more task after a thousand."""

import os
import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from river import linear_model, optim
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, RidgeCV
from statsmodels.genmod.bayes_mixed_glm import BinomialBayesMixedGLM
from statsmodels.regression.mixed_linear_model import MixedLM

from scripts.benchmarks.protocol import COLUMNS, print_table, seconds, split, spread
from torch_lifelong import Task
from torch_lifelong.data import synthetic
from torch_lifelong.learners import Hierarchical
from torch_lifelong.metrics.scores import score
from torch_lifelong.testing.fixtures import taught

# A peer learns the tasks, and returns a function of a task's place and some rows.
Peer = Callable[[Sequence[Task]], Callable[[int, np.ndarray], Any]]


def ours(tasks: Sequence[Task]) -> Any:
    """Use the default learner."""
    learner = taught(Hierarchical(), tasks)
    return lambda index, x: learner.predict(tasks[index].name, x)


def per_task(tasks: Sequence[Task]) -> Any:
    """Fit a scikit-learn model to each task; a task of one class gets a constant."""
    if tasks[0].kind == "regression":
        ridges = [RidgeCV(np.logspace(-2, 4, 13)).fit(*_arrays(task)) for task in tasks]
        return lambda index, x: ridges[index].predict(x)
    fits = [t.y.unique().numel() > 1 and LogisticRegression().fit(*_arrays(t)) for t in tasks]
    return lambda index, x: fits[index].predict_proba(x)[:, 1] if fits[index] else np.zeros(len(x))


def online(tasks: Sequence[Task]) -> Any:
    """Pass one River model over all rows, with an indicator of the task."""
    regression = tasks[0].kind == "regression"
    kind = linear_model.LinearRegression if regression else linear_model.LogisticRegression
    model = kind(optim.AdaGrad(0.3))
    for place, task in enumerate(tasks):
        for x, y in zip(task.x.tolist(), task.y.tolist(), strict=True):
            model.learn_one(dict(enumerate(x)) | {f"task {place}": 1}, y)
    one = model.predict_one if regression else lambda x: model.predict_proba_one(x)[True]
    return lambda place, rows: [one(dict(enumerate(x)) | {f"task {place}": 1}) for x in rows]


def boosted(tasks: Sequence[Task]) -> Any:
    """Fit LightGBM, with small trees, and the task as a category."""
    x, y, indices = _stacked(tasks)
    regression = tasks[0].kind == "regression"
    model = (LGBMRegressor if regression else LGBMClassifier)(
        n_estimators=200, learning_rate=0.03, num_leaves=8, n_jobs=1, verbose=-1
    ).fit(np.c_[indices, x], y, categorical_feature=[0])
    predict = model.predict if regression else lambda rows: model.predict_proba(rows)[:, 1]
    return lambda index, rows: predict(np.c_[np.full(len(rows), index), rows])


def mixed(tasks: Sequence[Task]) -> Any:
    """Fit statsmodels: random intercepts, and for binary tasks random slopes too."""
    x, y, indices = _stacked(tasks)
    design = np.c_[np.ones(len(x)), x]
    if tasks[0].kind == "regression":
        _, values, axes = np.linalg.svd(design, full_matrices=False)
        axes = axes[values > 1e-8 * values[0]].T  # as the indicators are collinear
        fit = MixedLM(y, design @ axes, indices).fit()
        weights, own = axes @ fit.fe_params, [each.iloc[0] for each in fit.random_effects.values()]
        return lambda index, rows: weights[0] + own[index] + rows @ weights[1:]
    blocks = sparse.block_diag([design[indices == index] for index in range(len(tasks))], "csr")
    kinds = np.tile(np.arange(design.shape[1]) > 0, len(tasks)).astype(int)
    fit = BinomialBayesMixedGLM(y, design, blocks, kinds).fit_vb(fit_method="L-BFGS-B")
    weights = fit.fe_mean + fit.vc_mean.reshape(len(tasks), -1)
    return lambda index, rows: expit(weights[index, 0] + rows @ weights[index, 1:])


PEERS: dict[str, Peer] = {
    "ours: `hierarchical`": ours,
    "scikit-learn, a model per task": per_task,
    "River": online,
    "LightGBM": boosted,
    "statsmodels, a mixed model": mixed,
}


def measured(peer: Peer, trains: Sequence[Task], tests: Sequence[Task]) -> tuple[float, float]:
    """Return the mean test score, and the seconds to learn."""
    start = time.perf_counter()
    predict = peer(trains)
    elapsed = time.perf_counter() - start
    return _mean_score([predict(t, test.x.numpy()) for t, test in enumerate(tests)], tests), elapsed


def avalanche(trains: Sequence[Task], tests: Sequence[Task]) -> dict[str, tuple[float, float]]:
    """Run its strategies in the interpreter that ``AVALANCHE_PYTHON`` names."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "stream")
        file.write_bytes(
            pickle.dumps([[_arrays(task) for task in side] for side in (trains, tests)])
        )
        script = Path(__file__).with_name("peer_avalanche.py")
        subprocess.run(
            [os.environ["AVALANCHE_PYTHON"], "-P", script, file], check=True, stdout=sys.stderr
        )
        results = pickle.loads(file.read_bytes())
    return {f"Avalanche, {name}": (_mean_score(p, tests), s) for name, (p, s) in results.items()}


def real_data_rows() -> Iterator[list[str]]:
    """Yield each peer's score in each column, and on the full sets its time over ours."""
    found: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for column in COLUMNS:
        for seed in range(5):
            trains, tests, *_ = split(Hierarchical(), column, seed)
            results = {name: measured(peer, trains, tests) for name, peer in PEERS.items()}
            if column == "Landmine AUC" and "AVALANCHE_PYTHON" in os.environ:
                results |= avalanche(trains, tests)
            for name, result in results.items():
                found.setdefault(name, {}).setdefault(column, []).append(result)
    own = found[next(iter(PEERS))]
    for name, columns in found.items():
        cells = [name]
        for column in COLUMNS:
            scores, times = np.array(columns.get(column, [(0, 0)])).T
            shown = [f"{scores.mean():.{3 if 'Landmine' in column else 2}f}"]
            if "scarce" not in column:
                ratio = spread(times / np.array(own[column])[:, 1])
                shown.append(f"{np.median(times):.2f} s" if columns is own else ratio)
            cells += shown if column in columns else [""] * len(shown)
        yield cells


def one_more_rows() -> Iterator[list[str]]:
    """Yield the time of task 1,001: a step for us, and a refit for a batch model."""
    results = []
    for seed in range(3):
        tasks = synthetic.related(n_tasks=1020, n_rows=120, noise=0.5, seed=seed).tasks()
        trains, tests = [task[:100] for task in tasks], [task[100:] for task in tasks[:1001]]
        learner = taught(Hierarchical(), trains[:1000])
        step = np.median([seconds(learner.learn, task) for task in trains[1000:]])
        error = _mean_score([learner.predict(test.name, test.x) for test in tests], tests)
        results.append(
            [(error, step), *(measured(p, trains[:1001], tests) for p in (boosted, mixed))]
        )
    errors, times = np.array(results).T
    for name, error, each in zip(("ours", "LightGBM", "statsmodels"), errors, times, strict=True):
        yield [
            name,
            f"{error.mean():.2f}",
            f"{1e3 * np.median(each):,.1f}",
            spread(each / times[0], 0),
        ]


def main() -> None:
    """Print the tables."""
    warnings.simplefilter("ignore")  # the peers', on convergence
    header = [
        "",
        "Landmine AUC",
        "time",
        "scarce Landmine",
        "Schools RMSE",
        "time",
        "scarce Schools",
    ]
    print_table(header, real_data_rows())
    print_table(["task 1,001", "RMSE", "ms", "time over ours"], one_more_rows())


def _arrays(task: Task) -> tuple[np.ndarray, np.ndarray]:
    return task.x.numpy(), task.y.numpy()


def _stacked(tasks: Sequence[Task]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = map(np.concatenate, zip(*map(_arrays, tasks), strict=True))
    return x, y, np.repeat(np.arange(len(tasks)), list(map(len, tasks)))


def _mean_score(predictions: Sequence[Any], tests: Sequence[Task]) -> float:
    pairs = zip(predictions, tests, strict=True)
    return float(np.nanmean([score(torch.as_tensor(p), test.classes, test) for p, test in pairs]))
