"""Categories with many levels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong import Model, load
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.auto.levels import crossed_effects, with_effects

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


@pytest.fixture(scope="module")
def sales():
    random = np.random.default_rng(0)
    items, shops = random.integers(200, size=2000), random.integers(5, size=2000)
    rows = pd.DataFrame({"task": shops, "item": [f"item {chr(97 + i % 26)}{i}" for i in items]})
    rows["x"] = random.normal(size=2000)
    return rows.assign(
        y=random.normal(0, 10, 200)[items] + shops + rows.x + random.normal(size=2000)
    )


@pytest.fixture(scope="module")
def model(sales):
    return Model().learn(sales[:1500])


def test_the_effects_are_those_of_a_dense_mixed_model():
    random = np.random.default_rng(0)
    tasks, items = random.integers(30, size=1500), random.integers(150, size=1500)
    y = random.normal(size=30)[tasks] + random.normal(size=150)[items] + random.normal(size=1500)
    design = np.hstack([np.eye(30)[tasks], np.eye(150)[items]])
    dense = np.linalg.solve(design.T @ design + np.eye(180), design.T @ (y - y.mean()))[30:]
    x = torch.tensor(items, dtype=torch.float64)[:, None] + 1
    levels = crossed_effects(Schema(groups=(-1,)), x, torch.tensor(y), torch.tensor(tasks))
    assert np.abs(levels.effects[0].numpy() * y.std() - dense).mean() < 0.06
    known, new = with_effects(x.new_tensor([[3], [999]]), torch.tensor([0]), *levels[:2])
    assert (known, new) == (levels.effects[0, 2], 0)


def test_a_rows_own_target_is_not_in_its_effect():
    y = torch.randn(600, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x, tasks = (torch.arange(600.0, dtype=torch.float64) // 2)[:, None], torch.arange(600) % 7
    effects = crossed_effects(Schema(groups=(-1,)), x, y, tasks).x[:, 0]
    assert torch.corrcoef(torch.stack([effects, y]))[0, 1] < 0.12


def test_every_level_counts_and_the_intervals_cover(model, sales, tmp_path):
    model.save(tmp_path)
    test, predicted = sales[1500:], load(tmp_path).predict(sales[1500:])
    means = sales[:1500].groupby("item").y.mean()
    assert model.encoding.names == ["item", "x"]
    assert (predicted.prediction - test.y).std() < 0.8 * (test.item.map(means) - test.y).std()
    assert 0.85 < test.y.between(predicted.lower, predicted.upper).mean() < 0.96
    served = model.predictor()(test[:3].to_dict("records"))
    np.testing.assert_allclose([row["prediction"] for row in served], predicted.prediction[:3])


@pytest.mark.slow
def test_levels_are_exported_forgotten_and_followed_by_new_columns(sales, tmp_path):
    secret = pd.DataFrame({"task": [9], "item": "secret", "x": 0.0, "y": 1.0})
    model = Model().learn(pd.concat([sales[:1500], secret], ignore_index=True))
    codes, rows = (
        model.export("0", tmp_path / "0.pt2")["codes"]["item"],
        sales[:1500].query("task == 0"),
    )
    x = torch.tensor(np.column_stack([rows.item.map(codes), rows.x]))
    exported = torch.export.load(tmp_path / "0.pt2").module()(x)
    np.testing.assert_allclose(exported, model.predict(rows)["prediction"], atol=1e-6)
    assert "secret" not in codes
    assert b"secret" not in pickle.dumps(model.forget("9").predictor())
    later = sales[1500:].assign(promo=np.arange(500) % 2)
    assert model.learn(later[:300]).score(later[300:]) < 1.3


def test_a_part_of_the_task_can_be_its_parent():
    rows = pd.MultiIndex.from_product([[*"abcd"], [*"xyz"], range(6)]).to_frame(
        name=["shop", "brand", "week"]
    )
    rows["y"] = np.random.default_rng(0).normal(rows.brand.map({"x": 5, "y": 20, "z": 50}))
    model = Model(task=["shop", "brand"], parent="brand").learn(rows.reset_index(drop=True))
    new = model.predict({"shop": "new", "brand": [*"xyz"], "week": 3})["prediction"]
    assert new.tolist() == pytest.approx([5, 20, 50], abs=1.5)
