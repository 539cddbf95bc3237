"""The quick ways to predict, against solving and predicting each task afresh in torch."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong import Model, Task
from torch_lifelong.learners import Auto
from torch_lifelong.learners.auto import cache, serving
from torch_lifelong.learners.auto.ensemble import Ensemble

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
TARGETS = {
    "regression": lambda random, score: score + 0.1 * random.normal(size=len(score)),
    "positive": lambda random, score: np.exp(score / 2 + 0.1 * random.normal(size=len(score))),
    "mostly zero": lambda random, score: random.poisson(np.exp(score / 3 - 3)) * 7.3,
    "count": lambda random, score: random.poisson(np.exp(score / 2)),
    "binary": lambda random, score: score + 0.3 * random.normal(size=len(score)) > 0,
}


def table(target, n, seed=0):
    """Return 12 tasks with a curve, a sharp interaction, a season, parents, ties and gaps."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.normal(size=(n, 2)), columns=["a", "b"])
    rows = rows.assign(task=random.integers(12, size=n), day=random.integers(60, size=n))
    rows = rows.assign(c=random.poisson(1, n), area=rows.task % 3, size=random.uniform(1, 2, n))
    score = np.sin(2 * rows.a) + 3 * ((rows.a > 0.3) ^ (rows.b > -0.2)) + rows.task / 3 - 3
    rows["y"] = TARGETS[target](random, score + np.sin(rows.day * 2 * np.pi / 7) + rows.c**2 / 9)
    return rows.assign(b=rows.b.where(random.random(n) > 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("time", [None, "day"])
@pytest.mark.parametrize("target", TARGETS)
def test_one_record_is_predicted_as_a_table_is(target, time):
    roles = {"kind": "count", "exposure": "size"} if target == "count" else {}
    model = Model(time=time, parent="area", **roles).learn(table(target, 900))
    assert model.learner.tabular.forests or target in ("count", "mostly zero")
    asked = table(target, 80, seed=1).drop(columns="y")
    asked = asked.assign(task=asked.task + 2, day=asked.day * 1.5 - 5, a=asked.a * 2)
    options = {} if target == "binary" else {"level": [0.5, 0.99], "quantiles": [0.1, 0.5]}
    expected = model.predict(asked, **options)
    found = pd.DataFrame(model.predictor(**options)(asked.to_dict("records")))
    np.testing.assert_allclose(found[expected.columns].astype(float), expected.astype(float), 1e-6)


@pytest.fixture(scope="module")
def small_tasks():
    rows = table("regression", 1500)
    rows["task"] = np.random.default_rng(0).geometric(0.02, 1500)
    return Model().learn(rows), rows.drop(columns="y")[:40]


@pytest.mark.parametrize("n_bytes", [0, 2**27], ids=["solved on demand", "solved in advance"])
def test_a_pickled_predictor_is_small_and_predicts_the_same(
    small_tasks, n_bytes, tmp_path, monkeypatch
):
    model, asked = small_tasks
    monkeypatch.setattr(serving, "CACHED_BYTES", n_bytes)
    model.save(tmp_path)
    pickled = pickle.dumps(model.predictor())
    assert len(pickled) < 3 * (tmp_path / "model.pt").stat().st_size
    found = pd.DataFrame(pickle.loads(pickled)(asked.to_dict("records")))
    expected = model.predict(asked)
    np.testing.assert_allclose(found[expected.columns], expected, 1e-7)


def test_only_tasks_whose_rows_or_ensemble_changed_are_solved_again(monkeypatch):
    torch.manual_seed(0)
    names, xs = list("abcdefgh"), list(torch.randn(8, 60, 2, dtype=torch.float64))
    learner, solved, solve = Auto(), [], Ensemble.solve
    learner.learn_many(Task(name, x, x[:, 0] + x[0, 1]) for name, x in zip(names, xs, strict=True))
    monkeypatch.setattr(Ensemble, "solve", lambda e, r, m: solved.append(len(m)) or solve(e, r, m))

    def n_solved(asked):
        solved.clear()
        found, count = learner.predict_many(asked, xs[: len(asked)]), sum(solved)
        torch.testing.assert_close(
            found, copy.deepcopy(learner).predict_many(asked, xs[: len(asked)])
        )
        return count

    assert [n_solved(names[:3]), n_solved(names), n_solved(["h", None, "a", "h"])] == [3, 5, 0]
    learner.learn(Task("c", [[0.0, 0.0]], [xs[2][0, 1]]))
    assert n_solved(names) == 1
    learner.forget("h")
    assert n_solved(names[:7]) == 7
    monkeypatch.setattr(cache, "CACHED_BYTES", 0)
    learner.learn(Task("c", [[0.0, 0.0]], [xs[2][0, 1]]))
    assert [n_solved(["c"]), n_solved(names[:7])] == [1, 6]
