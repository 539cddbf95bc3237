"""Multiclass tasks in the bank for tables."""

import pickle

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, load
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
CORNERS = {"a": (0, 0), "b": (6, 0), "c": (0, 6), "d": (6, 6)}


def corners(tasks, labels, n_rows, seed=0):
    random = np.random.default_rng(seed)
    rows = pd.MultiIndex.from_product([tasks, labels, range(n_rows)]).to_frame(
        name=["task", "y", "n"]
    )
    points = np.array([CORNERS[label] for label in rows.y]) + random.normal(size=(len(rows), 2))
    return rows.assign(u=points[:, 0], v=points[:, 1]).drop(columns="n").reset_index(drop=True)


@pytest.fixture(scope="module")
def model():
    return Model().learn(corners([*"pqr"], [*"abc"], 3))


@pytest.mark.slow
def test_classes_in_rings_are_told_apart():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(900, 2)), columns=["u", "v"]).assign(
        task=[*"abc"] * 300
    )
    rows["y"] = pd.qcut(np.hypot(rows.u, rows.v), 3, labels=[*"xyz"]).astype(str)
    assert Model().learn(rows[:600]).score(rows[600:]) > 0.9


@pytest.mark.slow
def test_a_class_that_comes_in_other_tasks_is_predicted_by_all(tmp_path):
    Model().learn(corners(range(5), [*"acd"], 10)).save(tmp_path)
    model, test = (
        load(tmp_path).learn(corners(range(5, 10), [*"abcd"], 10, 1)),
        corners(range(5), [*"abcd"], 10, 2),
    )
    assert model.learner.classes("0") == ("a", "c", "d", "b")
    assert (model.predict(test)["prediction"] == test.y).groupby(test.y).mean().min() > 0.9


def test_every_way_of_predicting_gives_each_classs_probability(model, tmp_path):
    rows = corners(["q", "new", "p"], [*"abc"], 1, 1)
    model.save(tmp_path)
    together = load(tmp_path).predict(rows)
    chances = together[["probability_a", "probability_b", "probability_c"]]
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    np.testing.assert_allclose(chances.max(axis=1), together["probability"])
    assert list(together["prediction"]) == list(rows.y)
    singly = pd.concat(model.predict(rows[at : at + 1]) for at in range(len(rows)))
    served = pickle.loads(pickle.dumps(model.predictor()))(rows.to_dict("records"))
    pd.testing.assert_frame_equal(singly, together)
    pd.testing.assert_frame_equal(pd.DataFrame(served).drop(columns="new_task"), together)
    assert list(model.predict(rows, probabilities=False)) == ["prediction", "probability"]


def test_two_classes_give_their_probabilities_on_request():
    rows = corners(["p"], [*"ab"], 5)
    predicted = Model(Hierarchical()).learn(rows).predict(rows, probabilities=True)
    np.testing.assert_allclose(predicted["probability_a"], 1 - predicted["probability"])
    np.testing.assert_allclose(predicted["probability_b"], predicted["probability"])
    with pytest.raises(InputError, match="Probabilities are for classes"):
        Model(Hierarchical(), target="u").learn(rows).predict(rows, probabilities=True)


def test_each_class_has_effects_of_the_right_sign(model):
    effects = model.effects("p")["effect"].loc["p"]
    assert effects.loc["b", "u"] > 0 > effects.loc["a", "u"]
    assert effects.loc["c", "v"] > 0 > effects.loc["b", "v"]


@pytest.mark.slow
def test_classes_take_a_parent_weights_and_a_key():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"task": np.arange(180) % 18, "id": np.arange(180), "weight": 1.0})
    rows["area"] = np.array(["north", "south", "west"])[rows.task % 3]
    rows["y"] = rows.area.where(random.random(180) < 0.9, "west")
    model = Model(parent="area", weight="weight", key="id").learn(rows)
    new = model.predict({"task": "new", "area": ["north", "south"]})
    assert list(new["prediction"]) == ["north", "south"]
    model.learn(rows[rows.task == 0].assign(y="south", weight=5.0))
    assert (model.predict({"task": 0})["prediction"][0], model.learner.schedule.n_rows) == (
        "south",
        180,
    )


@pytest.mark.slow
def test_a_bandit_goes_on_from_a_table_of_classes():
    model, rows = Model().learn(corners([*"pqr"], [*"abc"], 6)), corners(["new"], [*"abc"], 8, 1)
    (task,), episode, rewards = model.tasks(rows), model.learner.start("new"), []
    for x, label in zip(task.x, rows.y, strict=True):
        rewards.append(episode.act(x) == label)
        episode.observe(float(rewards[-1]))
    model.learner.update(episode.solution())
    assert np.mean(rewards) > 0.6
    assert model.score(rows) > 0.9
