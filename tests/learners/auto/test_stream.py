"""The default learner over time, and among odd tasks."""

import warnings

import numpy as np
import pytest
import torch

from torch_lifelong import Model, Task
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputWarning
from torch_lifelong.learners import Auto, Hierarchical, Isolated
from torch_lifelong.learners.auto import tabular as module
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught

WEIGHTS = np.array([2.0, -1.0, 0.5])


@pytest.fixture
def random():
    return np.random.default_rng(0)


def alike(random, n_tasks, n_rows=20, weights=WEIGHTS, noise=0.3, name="task"):
    xs = random.normal(size=(n_tasks, n_rows, 3))
    return [
        Task(f"{name} {index}", x, x @ weights + noise * random.normal(size=n_rows))
        for index, x in enumerate(xs)
    ]


def at_once(tasks, make=Auto):
    learner = make()
    learner.learn_many(tasks)
    return learner


def error(learner, name, weights=WEIGHTS, shift=0):
    x = np.random.default_rng(1).normal(size=(200, 3))
    return float(np.sqrt(np.mean((learner.predict(name, x).numpy() - x @ weights - shift) ** 2)))


@pytest.mark.parametrize("weights", [-WEIGHTS, 1000 * WEIGHTS, WEIGHTS / 1000])
@pytest.mark.parametrize("is_refitted", [False, True])
def test_an_odd_task_and_the_others_do_not_harm_each_other(weights, is_refitted, random):
    usual, noise = alike(random, 90), 0.3 * abs(weights[0]) / 2
    odd = alike(random, 1, weights=weights, noise=noise, name="odd")
    learner = at_once(usual + odd * is_refitted)
    learner.learn_many([] if is_refitted else odd)
    ours, alone = (error(each, "odd 0", weights) for each in (learner, at_once(odd, Isolated)))
    assert np.hypot(ours, noise) < 1.1 * np.hypot(alone, noise)
    assert error(learner, "task 3") < 0.1


@pytest.mark.parametrize("field", ["x", "y"])
@pytest.mark.parametrize("slip", [1e3, -1e8])
def test_one_wild_cell_harms_no_task(field, slip, random):
    tasks = alike(random, 20)
    getattr(tasks[0], field).view(-1)[0] = slip
    learner = at_once(tasks)
    assert max(error(learner, name) for name in ("task 0", "task 1", None)) < 0.1


def test_a_wild_target_does_not_reach_new_tasks_through_the_trees(random):
    tasks = [each.replace(y=each.y + 6 * (each.x[:, 0] > 0)) for each in alike(random, 30)]
    clean = at_once(tasks).predict(None, tasks[1].x)
    tasks[0].y[0] = 1e5
    assert (at_once(tasks).predict(None, tasks[1].x) - clean).abs().mean() < 0.2


@pytest.mark.slow
def test_each_task_has_an_interval_for_its_own_noise(random):
    learner = at_once(alike(random, 20, 40) + alike(random, 20, 40, noise=3, name="loud"))
    for name, noise in (("task", 0.3), ("loud", 3)):
        ends = [learner.predict_interval(f"{name} {i}", [[0, 0, 0]]) for i in range(20)]
        width = np.mean([float(upper - lower) for lower, upper in ends])
        assert width == pytest.approx(2 * 1.645 * noise, rel=0.15)


@pytest.mark.parametrize("n_rows", [2, 4])
def test_intervals_of_tiny_tasks_cover(n_rows, random):
    tasks = [each.replace(y=each.y + random.normal()) for each in alike(random, 300, n_rows + 5)]
    learner = at_once(each[:n_rows] for each in tasks)
    found = torch.cat(learner.predict_many(learner.names, [t.x[n_rows:] for t in tasks], 0.9))
    y = torch.cat([each.y[n_rows:] for each in tasks])
    assert 0.85 < ((found[:, 1] < y) & (y < found[:, 2])).double().mean() < 0.95


def scarce_score(n_tasks, seed):
    """Return the RMSE after 16 rows of each of some tasks that mix 10 directions of 20 features."""
    sizes = {"n_features": 20, "n_components": 10, "n_active": 2, "n_rows": 66}
    table = synthetic.sparse(n_tasks=n_tasks, noise=0.1, seed=seed, **sizes).table()
    train = table.groupby("task").head(16)
    return [Model(make()).learn(train).score(table.drop(train.index)) for make in (Auto, Isolated)]


def test_tasks_in_a_subspace_gain_much_and_a_few_tiny_ones_lose_nothing():
    ours, alone = scarce_score(60, seed=0)
    assert ours < 0.5 * alone
    ours, alone = np.mean([scarce_score(4, seed) for seed in range(4)], 0)
    assert ours < 1.05 * alone


def test_a_dozen_tasks_in_clusters_gain_from_their_correlations():
    scores = []
    for seed in range(4):
        table = synthetic.clustered(
            n_tasks=12, n_rows=66, n_features=30, n_components=5, noise=0.1, seed=seed
        ).table()
        train = table.groupby("task").head(16)
        scores.append(Model().learn(train).score(table.drop(train.index)))
    assert np.mean(scores) < 0.6  # Without correlations it is 0.7.


def test_a_lasting_change_is_announced_and_followed(random):
    learner = at_once(alike(random, 20, 60))
    with warnings.catch_warnings(action="error"):
        learner.learn_many(alike(random, 20, 5))
    with pytest.warns(InputWarning, match="latest 100 rows .* lasting change"):
        learner.learn_many(each.replace(y=each.y + 4) for each in alike(random, 20, 5))
    assert max(error(learner, name, shift=4) for name in ("task 0", None)) < 0.15


def test_new_rows_count_at_once_and_refits_are_geometric(random, monkeypatch):
    sizes, refit = [], module.refit

    def counted(schema, likelihood, tasks, quick, others):
        sizes.append((sum(len(each.y) for each in tasks), quick))
        return refit(schema, likelihood, tasks, quick=quick, others=others)

    monkeypatch.setattr(module, "refit", counted)
    tasks = [each.replace(y=each.y + 3 * random.normal()) for each in alike(random, 100, 10)]
    learner = taught(Auto(), tasks)
    assert sizes == [*((10 * 2**k, True) for k in range(7)), (1000, False)]
    learner.learn_many(each.replace(y=each.y + 5) for each in alike(random, 1, name="late"))
    assert len(sizes) == 8
    assert error(learner, "late 0", shift=5) < 0.2


@pytest.mark.slow
def test_pieces_end_as_one_call_does(random):
    tasks, learner = alike(random, 8), Auto()
    for start in range(0, 20, 5):
        learner.learn_many(each[start : start + 5] for each in tasks)
    for name in (None, "task 2"):
        torch.testing.assert_close(
            *(a.predict(name, tasks[0].x) for a in (learner, at_once(tasks)))
        )


@pytest.mark.parametrize("kind", ["regression", "binary", "count"])
def test_tasks_solved_in_batches_are_as_solved_alone(kind):
    sizes = [1, 2, 5, 9, 14, 30, 30, 60]
    tasks = [each[:n] for each, n in zip(related_tasks(kind, 8, 60), sizes, strict=True)]
    learner, xs = at_once(tasks), [each.x for each in reversed(tasks)]
    together = learner.predict_many(learner.names, xs, 0.8)
    unlearned = learner.many_solver([each.replace(name="new") for each in tasks], xs)()
    for task, x, found, solved in zip(tasks, xs, together, unlearned, strict=True):
        alone = learner.predict(task.name, x), *learner.predict_interval(task.name, x, 0.8)
        torch.testing.assert_close(found, torch.stack(alone, 1))
        torch.testing.assert_close(solved, alone[0])


@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (3, 0, 0, 2), (0, 5, 2500, 1)])
def test_known_and_new_tasks_are_predicted_together_as_alone(sizes, random):
    learner, names = at_once(alike(random, 3, n_rows=8)), ["task 2", None, "task 0", None]
    xs = [random.normal(size=(size, 3)) for size in sizes]
    for name, x, together in zip(names, xs, learner.predict_many(names, xs, 0.9), strict=True):
        alone = torch.stack([learner.predict(name, x), *learner.predict_interval(name, x)], 1)
        torch.testing.assert_close(together, alone)


def test_forgetting_leaves_the_state_of_a_learner_that_never_knew(random):
    tasks = alike(random, 12)
    learner = at_once(tasks)
    learner.forget("task 0", "task 5")
    found, expected = saved(learner), saved(at_once(tasks[1:5] + tasks[6:]))
    del found["_extra_state"], expected["_extra_state"]  # which counts the updates
    expect_same(found, expected, "a trace is left")


def test_on_narrow_multiclass_tasks_it_is_hierarchical():
    tasks = related_tasks("multiclass")
    ours, linear = (taught(make(), tasks) for make in (Auto, Hierarchical))
    assert torch.equal(*(each.predict("task 1", tasks[0].x) for each in (ours, linear)))
    assert (ours.keeps_rows, len(ours.rows)) == (False, 0)


@pytest.mark.parametrize("kind", ["regression", "count", "binary"])
@pytest.mark.parametrize("n_rows", [1, 2, 40])
def test_a_constant_target_is_predicted(kind, n_rows, random):
    x, classes = random.normal(size=(n_rows, 2)), (0, 1) if kind == "binary" else None
    learner = at_once(Task(name, x, np.zeros(n_rows, int), kind, classes) for name in "ab")
    for name in ("a", None):
        lower, upper = learner.predict_interval(name, x)
        mean = learner.predict(name, x)
        assert ((lower <= mean) & (mean <= upper) & upper.isfinite()).all()
        assert mean.max() < (1e-6 if kind == "regression" else 0.5 / n_rows**0.5)
