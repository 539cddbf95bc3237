"""An encoding that takes in what later tables show."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong import Model, load
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

pytestmark = pytest.mark.filterwarnings("ignore:The model has new features")
EFFECTS = {"jan": 0, "feb": 1, "mar": 2, "apr": 9, "may": -5}


@pytest.fixture
def sales():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"task": list("abcdef") * 40, "month": np.repeat(list(EFFECTS), 48)})
    rows["x"] = random.normal(size=240)
    noise = 0.3 * random.normal(size=240)
    return rows.assign(y=rows.index % 6 + 2 * rows.x + rows.month.map(EFFECTS) + noise)


def error(model, rows):
    return np.sqrt(((model.predict(rows)["prediction"] - rows.y) ** 2).mean())


@pytest.mark.parametrize("make", [Auto, Hierarchical])
def test_new_categories_are_learned_as_if_they_had_been_there(make, sales, tmp_path):
    Model(make()).learn(sales[:144]).save(tmp_path)
    with pytest.warns(InputWarning, match="new features: 'month = apr', 'month = may'"):
        model = load(tmp_path).learn(sales[144:])
    whole = Model(make()).learn(sales)
    assert model.encoding.names == whole.encoding.names
    tolerance = 1e-6 if make is Auto else 0.1
    np.testing.assert_allclose(model.predict(sales), whole.predict(sales), atol=tolerance)
    with pytest.warns(InputWarning, match="240 of 240 rows"):
        model.learn(sales)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_classes_follow_a_new_category(kind, sales):
    sales["y"] = np.where(sales.month == "apr", "high", np.where(sales.x > 0, "mid", "low"))
    sales = sales.replace({"mid": "high"}) if kind == "binary" else sales
    model = Model(Hierarchical()).learn(sales[:144]) if kind == "binary" else None
    if model is None:
        with pytest.warns(InputWarning, match="'high' are new classes"):
            model = Model(kind=kind).learn(sales[:144]).learn(sales[144:168])
    model.learn(sales[168:])
    assert (model.predict(sales)["prediction"] == sales.y).mean() > 0.9


def test_another_learner_keeps_its_width(sales):
    model = Model(ELLA()).learn(sales[:144])
    with pytest.warns(InputWarning, match="Their indicators are all 0"):
        model.learn(sales[144:])
    later = sales[:9].assign(z=1, x=sales.x[:9] + 1, y=sales.y[:9] + 2)
    with pytest.raises(InputError, match=r"ELLA cannot take the new column 'z'.*data\.ignore"):
        model.learn(later)
    assert model.learn(later, ignore="z").learner.frame.value.n_rows == 249
    with pytest.raises(InputError, match="'x' cannot be ignored"):
        model.learn(later, ignore="x")


@pytest.mark.filterwarnings("ignore:Column 'order_id'")
def test_results_identifiers_and_empty_columns_are_not_added(sales):
    model, later = Model(Hierarchical()).learn(sales[::2]), sales[1::2]
    names = model.encoding.names
    later = later.join(model.predict(later, quantiles=[0.1])).assign(
        order_id=later.index, note=None
    )
    assert model.learn(later[:60]).encoding.names == names
    assert model.learn(later[60:63]).encoding.names == names
    assert "order_id" in model.learn(later[63:], add="order_id").encoding.names


@pytest.mark.slow
@pytest.mark.parametrize("make", [Auto, Hierarchical])
@pytest.mark.parametrize("levels", [[0, 1], ["no", "yes"]])
def test_a_new_column_is_added(make, levels, sales, tmp_path):
    model, later = Model(make()).learn(sales[::2]), sales[1::2].assign(task=list("ace") * 40)
    promoted = np.arange(120) % 2
    later = later.assign(promo=np.array(levels)[promoted], y=later.y - 1 + 8 * promoted)
    with pytest.warns(InputWarning, match="new features: 'promo"):
        assert error(model.learn(later), later) < 0.5
    assert error(model, sales[::2].assign(promo=None)) < 0.5
    assert model.predict(sales).equals(model.predict(sales.assign(promo=None)))
    record = sales.iloc[0].to_dict()
    assert model.predictor()(record) == model.predictor()(record | {"promo": None})
    if levels[0] == 0:
        model.export("a", tmp_path / "a.pt2")
        x = torch.tensor([[0, 0, 1, 0, 0, 0.5, 1, 0]], dtype=torch.float64).repeat(2, 1)
        row = pd.DataFrame({"task": ["a"], "month": "jan", "x": 0.5, "promo": 1})
        found = torch.export.load(tmp_path / "a.pt2").module()(x)[0]
        assert float(found) == pytest.approx(model.predict(row)["prediction"][0])


@pytest.mark.filterwarnings("ignore:.*replace the earlier")
def test_with_a_key_old_rows_can_fill_a_new_column(sales):
    sales["id"] = sales.index
    model = Model(key="id").learn(sales.drop(columns="x")).learn(sales)
    assert error(model, sales) < 0.35
    assert model.learner.schedule.n_rows == 240


@pytest.mark.filterwarnings("ignore:Column 'x'")
@pytest.mark.parametrize("first", ["empty", "untypical"])
def test_what_stands_in_for_a_missing_number_does_not_hang_on_the_first_table(first, sales):
    sales.loc[sales.index % 7 == 0, "x"] = np.nan
    sales = sales.sort_values("x", na_position="first" if first == "empty" else "last")
    found = error(Model().learn(sales[:10]).learn(sales[10:]), sales)
    assert found < 1.02 * error(Model().learn(sales), sales)


def test_declared_levels_count_for_any_learner(sales):
    sales["month"] = pd.Categorical(sales.month, list(EFFECTS))
    sales["band"] = pd.Categorical(np.where(sales.y > 11, "top", "low"), ["low", "mid", "top"])
    with warnings.catch_warnings(action="error"):
        assert (
            error(Model(Isolated(), ignore="band").learn(sales[:48]).learn(sales[48:]), sales) < 0.4
        )
        labels = Model(Isolated(), target="band").learn(sales[:48]).learner.classes(None)
    assert labels == ("low", "mid", "top")


@pytest.mark.parametrize(
    ("values", "kind"), [([0, 1, 3, 5, 2, 7], "regression"), ([*"ababcc"], "multiclass")]
)
def test_a_guess_that_the_target_is_binary_gives_way(values, kind):
    rows = pd.DataFrame({"task": "a", "x": pd.factorize(np.array(values))[0], "y": values})
    model = Model().learn(rows[:2])
    with pytest.warns(InputWarning, match=f"now {kind}"):
        model.learn(rows[2:])
    found, expected = (each.predict(rows)["prediction"] for each in (model, Model().learn(rows)))
    pd.testing.assert_series_equal(found, expected)
    for fixed in (Model(kind="binary"), Model(Hierarchical())):
        with pytest.raises(InputError, match=f"data.kind={kind}"):
            fixed.learn(rows[:2]).learn(rows[2:])


def test_several_columns_name_a_task(tmp_path):
    rows = pd.DataFrame({"shop": ["a/b", "a", "a"] * 2, "item": ["c", "b/c", "d"] * 2})
    rows = rows.assign(x=[0] * 3 + [1] * 3, y=[10, 20, 30, 11, 21, 31])
    Model(Isolated(), ["shop", "item"]).learn(rows).save(tmp_path)
    assert load(tmp_path).learner.names == ["a\\/b/c", "a/b\\/c", "a/d"]
    assert error(load(tmp_path), rows) < 0.6
