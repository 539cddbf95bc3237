"""The ridge classifier from running totals, against a fit written from the formula."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from torch_lifelong import Task
from torch_lifelong.learners import ClassIncremental, class_totals
from torch_lifelong.numerics import ridge_path
from torch_lifelong.testing.fixtures import taught


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make narrow features take the paths of wide ones."""
    monkeypatch.setattr(ridge_path, "BLOCK", 7)
    monkeypatch.setattr(class_totals, "PANEL", 5)


def rows(n_rows, width):
    random, y = np.random.default_rng(0), np.arange(n_rows) % 4
    x = 5 + random.normal(size=(4, width))[y] + 3 * random.normal(size=(n_rows, width))
    x[:, :3] = 1  # as units that never fire are constant
    x[4] = x[0]
    return x, y


def in_tasks(x, y):
    """Cut the rows into tasks, of which the second has one row."""
    parts = np.split(np.argsort(y, kind="stable"), [9, 10, 21])
    return [Task(str(t), x[part], y[part], "multiclass") for t, part in enumerate(parts)]


def slow_probabilities(x, y, queries, penalty):
    n, z, targets, fits = len(x), x - x.mean(0), np.eye(4)[y], []
    for each in [penalty] if penalty else np.logspace(-4, 2, 25):
        solver = np.linalg.solve(z.T @ z + each * x.var(0).sum() * np.eye(x.shape[1]), z.T)
        hat = z @ solver + 1 / n
        error = n * (np.sum((targets - hat @ targets) ** 2) + 1e-3) / (n - np.trace(hat)) ** 2
        fits.append((error, (queries - x.mean(0)) @ solver @ targets + targets.mean(0)))
    error, scores = min(fits, key=lambda fit: fit[0])
    return softmax(4 * scores / min(error, 1), axis=1)


@pytest.mark.parametrize("penalty", [None, 0.01])
@pytest.mark.parametrize(("width", "kept"), [(6, 6), (30, 30), (50, 50), (90, 40)])
def test_the_stream_gives_the_cross_validated_ridge_of_all_rows(width, kept, penalty):
    x, y = rows(60, width)
    learner = taught(ClassIncremental(penalty=penalty), in_tasks(x[:40], y[:40]))
    expected = slow_probabilities(x[:40], y[:40], x[40:], penalty)
    assert learner.totals.value.scatter.shape == (kept, width)
    np.testing.assert_allclose(learner.predict(None, x[40:]), expected, atol=1e-7)


def test_the_factor_is_that_of_the_scatter_matrix_and_not_the_rows():
    x = np.random.default_rng(0).normal(size=(30, 60))
    totals = taught(ClassIncremental(), in_tasks(x, np.arange(30) % 4)).totals.value
    expected = np.linalg.qr(x - x.mean(0), mode="r")
    np.testing.assert_allclose(totals.scatter.abs(), np.abs(expected), atol=1e-9)


@pytest.mark.parametrize("penalty", [None, 0.1])
def test_wide_rows_that_never_vary_give_the_more_frequent_class(penalty):
    x, y = np.ones((12, 40)), np.arange(12) % 3 // 2
    learner = taught(ClassIncremental(penalty=penalty), [Task("a", x, y, "multiclass")])
    assert learner.predict(None, x[:1] + 1)[0, 0] == pytest.approx(0.78, abs=0.02)


def test_it_solves_only_when_asked_and_then_once(monkeypatch):
    solves, solve = [], class_totals.Totals.weights
    monkeypatch.setattr(class_totals.Totals, "weights", lambda *a: solves.append(1) or solve(*a))
    x, y = rows(40, 20)
    *tasks, last = in_tasks(x, y)
    learner = taught(ClassIncremental(expansion=50), tasks)
    solution = learner.solve(last)
    assert not solves
    for name in (None, "0", "1"):
        learner.predict(name, x)
    early = [solution.predict(x) for _ in range(2)]
    assert len(solves) == 2
    learner.update(solution)
    assert torch.equal(learner.predict(last.name, x), early[1])
