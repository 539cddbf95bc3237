"""Tasks that are named by several columns share by each of them."""

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, load
from torch_lifelong.learners import Hierarchical
from torch_lifelong.learners.auto.levels import Factor, task_effects

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
TASK = ["store", "item"]


def table(shared=1.0, own=0.2):
    """Return four rows for each of 10 stores and 20 items, with their true means."""
    random = np.random.default_rng(0)
    store, item, _ = np.indices((10, 20, 4)).reshape(3, -1)
    mean = shared * (random.normal(size=10)[store] + random.normal(size=20)[item])
    mean += own * random.normal(size=(10, 20))[store, item]
    x, is_new = random.normal(size=800), (store + 3 * item) % 5 == 0
    rows = pd.DataFrame({"store": [f"S/{s}" for s in store], "item": item, "x": x})
    return rows.assign(y=random.normal(mean + x / 2)), mean + x / 2, is_new


@pytest.fixture(scope="module")
def model():
    rows, _, is_new = table()
    return Model(task=TASK).learn(rows[~is_new])


def test_a_new_pair_gets_the_effects_of_its_store_and_item(model, tmp_path):
    rows, mean, is_new = table()
    model.save(tmp_path)
    predicted = load(tmp_path).predict(rows)
    assert (predicted.prediction - mean)[is_new].std() < 0.4
    assert (predicted.prediction - mean)[~is_new].std() < 0.38  # A task's own mean has 0.5.
    served = model.predictor()(rows[:8].to_dict("records"))
    np.testing.assert_allclose([row["prediction"] for row in served], predicted.prediction[:8])
    elsewhere = model.predict(rows.assign(store="new"))
    assert (elsewhere.upper - elsewhere.lower).mean() > 1.1 * (
        predicted.upper - predicted.lower
    ).mean()


@pytest.mark.parametrize("kind", ["count", "regression"])
def test_the_effects_may_multiply(kind):
    rows, mean, is_new = table(own=0.05)
    random, rates = np.random.default_rng(1), np.exp(mean + 2)
    y = random.poisson(rates) if kind == "count" else rates * random.gamma(20, 1 / 20, 800)
    model = Model(task=TASK, kind=kind).learn(rows.assign(y=y)[~is_new])
    assert np.log(model.predict(rows).prediction / rates)[is_new].abs().mean() < 0.12


def test_parts_that_tell_nothing_change_nothing():
    rows = table(shared=0, own=1)[0]
    joined = rows.assign(task=rows.store + rows.item.astype(str)).drop(columns=TASK)
    expected = Model().learn(joined).predict(joined)
    np.testing.assert_allclose(Model(task=TASK).learn(rows).predict(rows), expected, atol=1e-6)


def test_a_task_gets_the_effect_that_the_other_tasks_give_its_level():
    random, levels = np.random.default_rng(0), np.arange(60) // 3
    means, weights = random.normal(3 * random.normal(size=20)[levels]), random.random(60) + 1
    part = Factor(levels, 0.5)
    part.fit(means, weights)
    others = ((levels[:, None] == levels) & ~np.eye(60, dtype=bool)) * weights
    np.testing.assert_allclose(task_effects(part), others @ means / (others.sum(1) + 0.5))


def test_a_part_of_the_task_can_be_its_parent():
    rows = pd.MultiIndex.from_product([[*"abcd"], [*"xyz"], range(6)]).to_frame(
        name=["shop", "brand", "week"]
    )
    rows["y"] = np.random.default_rng(0).normal(rows.brand.map({"x": 5, "y": 20, "z": 50}))
    model = Model(task=["shop", "brand"], parent="brand").learn(rows.reset_index(drop=True))
    new = model.predict({"shop": "new", "brand": [*"xyz"], "week": 3})["prediction"]
    assert new.tolist() == pytest.approx([5, 20, 50], abs=1.5)


def test_forgetting_a_task_takes_it_out_of_its_store_and_item(model):
    rows, _, is_new = table()
    other = pd.DataFrame({"store": ["secret"], "item": 3, "x": 1.0, "y": 9.0})
    forgetful = Model(task=TASK).learn(pd.concat([other, rows[~is_new]])).forget("secret/3")
    np.testing.assert_allclose(forgetful.predict(rows), model.predict(rows), atol=1e-6)


def test_other_learners_get_no_codes():
    assert Model(Hierarchical(), task=TASK).learn(table()[0][:40]).encoding.names == ["x"]


def test_a_binary_target_may_come_to_have_many_classes():
    rows = table()[0][:160].assign(y=lambda rows: np.where(rows.x > 0, "up", "down"))
    later = rows[80:].assign(y=[f"c{at % 40}" for at in range(80)], price=rows.x**2)
    model = Model(task=TASK).learn(rows[:80]).learn(later)
    assert model.encoding.names == ["x", "price", "price = (empty)"]
    assert len(model.learner.classes(None)) == 42
