import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model
from torch_lifelong.learners.auto import effects


def table(n=300):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(n, 3)), columns=["u", "v", "y"])
    return rows.assign(
        task=np.where(np.arange(n) % 10, "large", "small"), on=random.random(n) < 0.3
    )


def rises(model, rows, low, high, column="prediction", link=lambda values: values):
    ends = (link(model.predict(rows.assign(**end))[column]) for end in (high, low))
    return (next(ends) - next(ends)).groupby(rows.task).mean()


@pytest.fixture(scope="module")
def stepped():
    rows = table(400).astype({"on": int})
    # Only trees can follow this, and its sign is not that of most rows.
    rows["y"] = 0.1 * rows.y + rows.on * np.where((rows.u > 0.3) & (rows.v > 0.3), 8, -0.5)
    return rows, Model().learn(rows)


@pytest.mark.slow
def test_an_effect_is_the_mean_change_of_the_predictions_with_their_trees(stepped):
    rows, model = stepped
    expected = rises(model, rows, {"on": 0}, {"on": 1})
    np.testing.assert_allclose(model.effects()["effect", "on"][expected.index], expected)


@pytest.mark.slow
def test_the_interval_covers_the_error_of_averaging_over_few_rows(stepped, monkeypatch):
    whole = stepped[1].effects("large").loc["large"].xs("on", level=1)
    monkeypatch.setattr(effects, "MOST_ROWS", 16)
    few = stepped[1].effects("large").loc["large"].xs("on", level=1)
    assert few.lower < whole.effect < few.upper
    assert few.upper - few.lower > 2 * (whole.upper - whole.lower)


def test_a_number_moves_only_between_values_that_it_has_taken():
    rows = table(150).drop(columns=["v", "on"])
    rows["days_off"] = np.select([rows.index % 15 == 1, rows.index % 30 == 2], [1, 2])
    rows["y"] = np.random.default_rng(0).poisson(200 * np.array([1, 0.4, 0.6])[rows.days_off])
    model, days = Model(kind="count").learn(rows), rows.days_off
    low, high = (days - 1).clip(0), (days + 1).clip(upper=2)
    expected = rises(model, rows, {"days_off": low}, {"days_off": high}, link=np.log)
    expected /= (high - low).groupby(rows.task).mean()
    found = model.effects().xs("days_off", axis=1, level=1).loc[expected.index]
    np.testing.assert_allclose(found.effect, expected)
    assert found.upper["large"] < 0


def test_a_class_effect_is_the_change_in_its_log_probability_less_the_mean():
    rows = table(120).astype({"on": int}).drop(columns="v")
    rows["y"] = pd.cut(rows.y + 2 * rows.on, [-9, 0, 1, 9], labels=list("abc")).astype(str)
    model = Model().learn(rows)
    by_class = {
        c: rises(model, rows, {"on": 0}, {"on": 1}, f"probability_{c}", np.log) for c in "abc"
    }
    expected = pd.DataFrame(by_class).T
    expected = (expected - expected.mean()).unstack()
    np.testing.assert_allclose(model.effects()["effect", "on"][expected.index], expected)


@pytest.mark.slow
def test_a_peak_on_the_first_day_does_not_pass_for_a_trend():
    day = np.arange(420) // 3
    y = 0.003 * day + 4 * (day % 7 == 0) + np.random.default_rng(0).normal(0, 0.1, 420)
    model = Model(time="day").learn(pd.DataFrame({"task": np.arange(420) % 3, "day": day, "y": y}))
    np.testing.assert_allclose(model.effects()["effect", "day"], 0.003, atol=0.0025)
