"""Going on from a model, its check of new rows, and back-tests."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, load
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical, Isolated

TABLE = "data.path=all.csv data.task=task data.target=y"


@pytest.fixture
def days(command):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"task": list("abcdef") * 40, "day": np.arange(240) // 6})
    rows["x"], rows["colour"] = random.normal(size=240), random.choice(["red", "blue"], 240)
    rows["y"] = rows.index % 6 + 0.1 * rows.day + rows.x + 0.3 * random.normal(size=240)
    rows.to_csv("all.csv", index=False)
    return rows


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.slow
def test_going_on_learns_every_row_and_scores_it_first(days, command, capsys):
    Model(key="day").learn(days[:180]).save("a")
    days.loc[170, "y"] += 0.5
    days[150:].to_csv("new.csv", index=False)
    command("train", "model=a data.path=new.csv out=b")
    said, online = capsys.readouterr(), pd.read_csv("b/online.csv")
    expected = load("a").predict(days.loc[[170, *range(180, 240)]])
    np.testing.assert_allclose(online[list(expected)], expected)
    assert summary("b")["online"]["score"] == pytest.approx(
        np.sqrt(((online.prediction - online.target) ** 2).mean())
    )
    assert "No verdict" in said.out
    assert "have changed in 1 row (first: row 22)" in said.err
    found = [y for rows in load("b").learner.rows.values() for y in rows.y.tolist()]
    np.testing.assert_allclose(sorted(found), sorted(days.y))


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["auto", "hierarchical", "hierarchical data.key=day"])
def test_held_out_rows_are_written_out_and_can_be_learned_later(learner, days, command):
    command("train", TABLE, f"learner={learner} data.learn_held_out=false out=a")
    held_out = pd.read_csv("a/held_out.csv")
    rows = days.loc[held_out["row"] - 2]
    np.testing.assert_allclose(held_out["prediction"], load("a").predict(rows)["prediction"])
    command("train", "model=a data.path=all.csv out=b")
    assert pd.read_csv("b/online.csv")["row"].tolist() == held_out["row"].tolist()
    assert load("b").rows_to_learn(days, repeats=False).empty


@pytest.mark.slow
def test_a_cumulative_export_after_held_out_rows_counts_once(days, command):
    days[:120].to_csv("all.csv", index=False)
    command("train", TABLE, "learner=hierarchical out=0")
    for night, end in enumerate((180, 240)):
        days[:end].to_csv("all.csv", index=False)
        command("train", f"model={night} data.path=all.csv out={night + 1}")
        assert load(str(night + 1)).learner.frame.value.n_rows == end


def test_a_night_with_nothing_new_leaves_the_model(days, command):
    Model(Isolated(), key="day").learn(days).save("a")
    command("train", "model=a data.path=all.csv out=b")
    assert load("b").predict(days).equals(load("a").predict(days))


@pytest.mark.slow
def test_a_correction_that_is_held_out_takes_the_wrong_row_away(days, command):
    Model(key="day").learn(days.assign(y=days.y + 100)).save("a")
    command("train", "model=a data.path=all.csv data.test_fraction=0.5 out=b")
    assert max(rows.y.max() for rows in load("b").learner.rows.values()) < 50


def test_baselines_with_a_shorter_history_give_no_verdict(days, command, capsys):
    Model(Hierarchical()).learn(days[:120]).save("a")
    days[120:].to_csv("new.csv", index=False)
    command("train", "model=a data.path=new.csv data.test_fraction=0.5 out=b")
    assert summary("b")["n_rows_held_out"] == 60
    assert "Sharing" not in capsys.readouterr().out + Path("b/report.html").read_text()


def test_the_command_takes_rows_out(days, command):
    Model(key="day").learn(days).save("a")
    days[:7][["day", "task"]].to_csv("wrong.csv", index=False)
    command("forget", "model=a data.path=wrong.csv out=b")
    assert load("b").learner.schedule.n_rows == 233
    with pytest.raises(SystemExit, match="either tasks"):
        command("forget", "model=a out=c")


def test_the_check_names_a_far_row_a_moved_column_and_a_worse_task(days, command, capsys):
    model, new = Model(key="day").learn(days[:150]), days[150:].copy()
    calm = model.check(new)
    assert (calm.rows["is_far"].sum(), len(calm.columns), len(calm.tasks)) == (0, 0, 0)
    new.loc[150, "y"] *= 100
    new.loc[new.task == "c", "y"] += np.resize([1, -1], 15)
    new.assign(x=new.x + 2, y=new.y + 2, colour="red").replace({"task": {"f": "<b>"}}).to_csv(
        "new.csv", index=False
    )
    model.save("a")
    command("train", "model=a data.path=new.csv out=b")
    found, said = summary("b")["check"], capsys.readouterr().out
    assert found["far_rows"][0]["row"] == "row 2"
    assert [each["column"] for each in found["moved_columns"]] == ["x", "colour = blue"]
    # Task b may follow, as its own slope is a little off and x has moved far.
    assert [each["task"] for each in found["worse_tasks"]] in (["c"], ["c", "b"])
    for text in (said, Path("b/report.html").read_text()):
        assert all(each in text for each in ("row 2, task a", "column x", "error of task c"))


def test_the_check_of_classes_finds_a_task_that_has_turned(days):
    days["y"] = np.where(days.x > 0, "yes", "no")
    new = days[150:].assign(x=days.x.where(days.task != "b", -days.x))
    assert Model(Hierarchical()).learn(days[:150]).check(new).tasks["task"].tolist() == ["b"]


def test_a_backtest_is_a_loop_over_origins(days):
    model = Model(Hierarchical(), time="day")
    found = model.backtest(days.sample(frac=1, random_state=0), [24, 31.5], horizon=5)
    assert model.encoding is None
    assert found.by_horizon["rows"].to_dict() == dict.fromkeys(range(1, 6), 12)
    rows = found.rows[found.rows["origin"] == "24"].sort_index()
    past, ahead = days[days.day <= 24], days[days.day.between(25, 29)]
    for column, make in (("prediction", Hierarchical), ("isolated_prediction", Isolated)):
        expected = Model(make()).learn(past).predict(ahead)["prediction"]
        np.testing.assert_allclose(rows[column], expected, atol=0.05)
    assert rows["last_value_prediction"].tolist() == past.y[-6:].tolist() * 5
    errors = found.rows["prediction"] - found.rows["target"]
    assert found.overall["model"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert found.by_task["model"]["a"] == pytest.approx(
        np.sqrt((errors[found.rows.task == "a"] ** 2).mean())
    )
    inside = found.rows["target"].between(found.rows["lower"], found.rows["upper"])
    assert found.overall["coverage"] == inside.mean()


def test_a_backtest_takes_the_kind_from_all_rows(days):
    days["y"] = np.where(days.day < 25, days.x > 0, days.y.round())
    found = Model(Hierarchical(), time="day").backtest(days, [20, 30])
    errors = found.rows["prediction"] - found.rows["target"]
    assert found.overall["model"] == pytest.approx(np.sqrt((errors**2).mean()))


@pytest.mark.parametrize("labels", [["no", "yes"], ["low", "mid", "top"]])
def test_a_backtest_of_classes_beats_the_last_value(labels, days):
    days["y"] = pd.qcut(days.x, len(labels), labels).astype(str)
    found = Model(Hierarchical()).learn(days).backtest(days, 2, time="day").overall
    assert found["model"] < 0.5 * found["last_value"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a time"),
        ({"time": "day", "origins": 40}, "below the 40 times"),
        ({"time": "day", "origins": [39]}, "and after them"),
        ({"time": "day", "horizon": 0}, "horizon"),
    ],
)
def test_a_backtest_that_cannot_be_is_refused(settings, message, days):
    with pytest.raises(InputError, match=message):
        Model().backtest(days, **settings)


@pytest.mark.slow
@pytest.mark.draws
def test_the_command_backtests_and_then_learns_all(days, command):
    command("train", TABLE, "data.time=day data.split.origins=2 out=a")
    found = summary("a")["backtest"]
    assert [each["origin"] for each in found["by_origin"]] == ["19", "29"]
    assert found["model"] < 0.4 < found["last_value"]
    assert (len(pd.read_csv("a/backtest.csv")), summary("a")["n_rows"]) == (120, 240)
    assert "steps ahead" in Path("a/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "unit"), [("", "Tasks: 6"), ("data.split.origins=4", "Origins: 4")]
)
def test_where_seeds_change_nothing_a_comparison_still_has_an_interval(
    keys, unit, days, command, capsys
):
    command("compare", TABLE, "data.split.time=day learners=[pooled,isolated] seeds=2 out=a", keys)
    gain = summary("a")["learners"]["isolated"]["gain"]
    assert gain["low"] + 0.01 < gain["value"] < gain["high"] - 0.01
    assert unit in capsys.readouterr().out


@pytest.mark.slow
def test_counts_with_weights_are_compared_with_plain_learners(days, command):
    days.assign(y=days.y.abs().round(), w=1 + days.index % 2).to_csv("all.csv", index=False)
    command("compare", TABLE, "data.kind=count data.weight=w learners=[pooled,auto] seeds=2 out=a")
    assert summary("a")["learners"]["auto"]["gain"]["value"] > 0
