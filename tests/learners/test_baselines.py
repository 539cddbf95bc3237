import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from torch_lifelong import Task
from torch_lifelong.learners import Isolated
from torch_lifelong.numerics import indicators
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.units import in_common_units
from torch_lifelong.testing.fixtures import taught

WIDTH = 150


def episodes(n_tasks, ways, shots, signal=0.45, kind="multiclass"):
    """Tasks whose rows differ in length about a common centre. The last 40 rows a class test."""
    random, y = np.random.default_rng(0), np.arange(ways * (shots + 40)) % ways
    for number in range(n_tasks):
        x = signal * random.normal(size=(ways, WIDTH))[y] + random.normal(size=(len(y), WIDTH))
        yield Task(str(number), 3 + x * random.uniform(0.7, 1.4, (len(y), 1)), y, kind)


def test_it_matches_a_ridge_on_rows_of_unit_length_with_one_row_a_class():
    tasks = list(episodes(30, 5, 1))
    learner, ours, theirs = taught(Isolated(), [task[:5] for task in tasks]), [], []
    for task in tasks:
        x = torch.nn.functional.normalize(task.x - 3)
        scores = Ridge(0.3).fit(x[:5], np.eye(5)).predict(x[5:])
        theirs.append(scores.argmax(1) != task.y[5:].numpy())
        ours.append(learner.predict(task.name, task.x[5:]).argmax(1) != task.y[5:])
    assert np.mean(ours) < 1.05 * np.mean(theirs)


def test_no_task_sees_the_labels_of_another():
    *others, last = episodes(4, 3, 2)
    shuffled = [task.replace(y=task.y.roll(1)) for task in others]
    one, two = (taught(Isolated(), [*tasks, last[:6]]) for tasks in (others, shuffled))
    assert torch.equal(one.predict(last.name, last.x), two.predict(last.name, last.x))


@pytest.mark.parametrize(("signal", "most"), [(0.0, 0.75), (0.6, 0.1)])
def test_probabilities_are_as_sure_as_the_rows_left_out_allow(signal, most):
    tasks = list(episodes(10, 2, 10, signal, "binary"))
    learner = taught(Isolated(), [task[:20] for task in tasks])
    assert np.mean([log_loss(t.y[20:], learner.predict(t.name, t.x[20:])) for t in tasks]) < most


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
@pytest.mark.parametrize("n_odd", [3, WIDTH])
def test_columns_in_very_different_units_cost_little(kind, n_odd):
    tasks = list(episodes(10, 2, 8, 0.3, kind))
    units = torch.ones(WIDTH)
    units[:n_odd] = torch.logspace(-5, 5, n_odd)

    def loss(tasks):
        learner = taught(Isolated(), [task[:16] for task in tasks])
        return np.mean([log_loss(t.y[16:], learner.predict(t.name, t.x[16:])) for t in tasks])

    assert loss([task.replace(x=task.x * units) for task in tasks]) < loss(tasks) + 0.06


def test_only_columns_in_units_of_their_own_keep_their_variances():
    x = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0)).double()
    x[:, :3] *= torch.tensor([1e4, 1e-4, 0.0])
    own = Moments.of(x)
    variance = in_common_units(own).variance[:-1]
    torch.testing.assert_close(variance[:3], own.variance[:3], atol=0, rtol=1e-9)
    assert len(variance[3:].unique()) == 1


@pytest.mark.parametrize("n_rows", [2, 6, 30])
def test_rectified_features_that_hardly_fired_are_not_magnified(n_rows):
    random = np.random.default_rng(0)
    x = (random.normal(size=(n_rows, 1000)) - random.uniform(0, 1.5, 1000)).clip(0) ** 1.5
    scale = in_common_units(Moments.of(torch.tensor(x))).inverse_scale()
    assert scale.max() < 1.01 * scale[scale > 0].median()


@pytest.mark.parametrize("n_rows", [9, 30])
def test_the_fit_and_its_rows_left_out_are_those_of_a_plain_ridge(n_rows, monkeypatch):
    x = torch.randn(n_rows, 20, generator=torch.Generator().manual_seed(0)).double()
    targets, seen = torch.eye(3).double()[torch.arange(n_rows) % 3], []
    monkeypatch.setattr(indicators, "_sharpness", lambda s, *_: seen.append(s) or s.new_ones(()))
    weights = indicators.fit_indicators(x, targets)
    ridge = Ridge(float(x.var(0, correction=0).sum()) / 4)
    np.testing.assert_allclose(
        weights[0] + x @ weights[1:] + 1 / 3, ridge.fit(x, targets).predict(x)
    )
    np.testing.assert_allclose(seen[0][0] + 1 / 3, ridge.fit(x[1:], targets[1:]).predict(x[:1])[0])


@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_a_batch_of_wide_tasks_is_fitted_as_each_alone(kind):
    random = np.random.default_rng(0)
    xs = [random.normal(size=(n_rows, 110)) for n_rows in (1, 2, 9, 30, 140)]
    classes = (0, 1) if kind == "binary" else None
    tasks = [Task(str(len(x)), x, 1 * (x[:, 0] > 0), kind, classes) for x in xs]
    batched, single = Isolated(), taught(Isolated(), tasks)
    batched.update_many(batched.solve_many(tasks))
    for name in single.names:
        pair = (learner.predict(name, xs[-1]) for learner in (batched, single))
        torch.testing.assert_close(*pair, atol=1e-3, rtol=0)
