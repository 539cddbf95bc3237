"""Rows that come again, are corrected or are taken out."""

import warnings

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, load
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

quiet = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def months(random):
    """Five cities over 30 months, month by month."""
    rows = pd.DataFrame({"task": list("abcde") * 30, "month": np.arange(150) // 5})
    rows["x"] = random.normal(size=150).round(3)
    return rows.assign(
        y=(50 + 3 * (rows.index % 5) + 2 * rows.x + random.normal(size=150)).round(2)
    )


def n_rows(model):
    learner = model.learner
    if isinstance(learner, Hierarchical):
        return int(learner.frame.value.n_rows)
    return sum(len(each.y) for each in learner.rows.values())


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("make", [Auto, Hierarchical])
@pytest.mark.parametrize(
    "draw",
    [
        lambda r: {"task": "shop", "x": r.choice(["A", "B"], 8), "y": r.random(8) < 0.15},
        lambda r: {"task": range(40), "x": np.arange(40) / 7, "y": r.random(40) < 0.01},
        lambda r: {"task": [*"ab"] * 4, "x": np.arange(8) // 2, "y": r.poisson(0.7, 8)},
    ],
    ids=["trial", "rare events", "fixed design"],
)
def test_fresh_rows_that_equal_old_ones_are_all_learned(make, draw, random):
    model = Model(make(), kind="regression")
    nights = [pd.DataFrame(draw(random)).astype({"y": int}) for _ in range(12)]
    for night in nights:
        model.learn(night)
    assert n_rows(model) == sum(map(len, nights))


@pytest.mark.parametrize("make", [Auto, Hierarchical])
def test_a_sliding_window_and_a_cumulative_one_count_once(make, months):
    model = Model(make()).learn(months[:100])
    with pytest.warns(InputWarning, match="100 of 110 rows"):
        model.learn(months[:110])
    with warnings.catch_warnings(action="error"):
        model.learn(months[110:120])
    with pytest.warns(InputWarning, match="60 of 65 rows"):
        model.learn(months[60:125])
    assert n_rows(model) == 125


@quiet
@pytest.mark.parametrize("make", [Auto, Hierarchical, Isolated])
def test_with_a_key_any_overlap_counts_once_however_it_is_written(make, months):
    months["month"] = pd.Timestamp("2020-01-13") + pd.to_timedelta(31 * months.month, "D")
    model = Model(make(), key=["task", "month"]).learn(months[:100])
    typed = months.assign(month=months.month.dt.strftime("%d %B %Y")).astype(str)
    assert n_rows(model.learn(pd.concat([typed[60:], typed[140:]]))) == 150


@quiet
@pytest.mark.parametrize("how", ["key", "unlearn by key", "unlearn by value"])
def test_a_corrected_row_is_as_if_it_had_always_been_right(how, months):
    settings = {"time": "month", "key": () if "value" in how else "month"}
    wrong = months.assign(y=months.y.where(months.index != 33, 5000))
    model, right = Model(**settings).learn(wrong), months
    if how == "key":
        model.learn(months[30:40])
    else:
        model.unlearn(wrong[33:34] if "value" in how else wrong[33:34][["task", "month"]])
        right = months.drop(index=33)
    expected = Model(**settings).learn(right).predict(months)
    error = (expected["prediction"] - months.y).std()
    assert (model.predict(months) - expected).abs().max(axis=None) < 0.01 * error


@pytest.mark.slow
@quiet
@pytest.mark.parametrize(("key", "seed"), [("id", 0), ("id", 1), ((), 2), ((), 3)])
def test_a_random_walk_never_loses_or_doubles_a_row(key, seed, tmp_path):
    random, model, truth, tables = np.random.default_rng(seed), Model(key=key), {}, []

    def frame(ids):
        return pd.DataFrame([truth[i] for i in ids]).drop(columns=[] if key else "id")

    def some():
        return random.permutation(list(truth))[: random.integers(1, 4)]

    steps = ["learn", "repeat", "correct", "unlearn", "reload"]
    for turn, step in enumerate(["learn"] * 3 + [*random.permutation(steps * 3)]):
        if step == "learn":
            tables.append(range(10 * turn, 10 * turn + 9))
            for i in tables[-1]:
                x, y = random.normal(size=2)
                truth[i] = {"id": i, "task": "abcdefg"[random.integers(7)], "x": x, "y": y}
            model.learn(frame(tables[-1]))
        elif step == "repeat":
            held = [i for ids in tables for i in ids if i in truth]
            model.learn(frame(some() if key else random.permutation(held)))
        elif step == "reload":
            model.save(tmp_path)
            model = load(tmp_path)
        else:
            ids = some()
            if step == "unlearn" or not key:
                model.unlearn(frame(ids))
            for i in ids:
                truth[i] = truth[i] | {"y": random.normal()}
            if step == "correct":
                model.learn(frame(ids))
            else:
                truth = {i: row for i, row in truth.items() if i not in ids}
        found = [(name, y) for name, rows in model.learner.rows.items() for y in rows.y.tolist()]
        assert sorted(found) == sorted((row["task"], row["y"]) for row in truth.values()), step


def test_unlearned_rows_can_be_learned_again(months):
    model = Model().learn(months[:100]).learn(months[100:])
    assert n_rows(model.unlearn(months[100:])) == 100
    assert n_rows(model.learn(months[100:])) == 150
    assert "a" not in model.unlearn(months[months.task == "a"]).learner


@pytest.mark.parametrize("key", ["month", ()])
def test_unlearning_a_row_that_is_not_there_changes_nothing(key, months):
    model = Model(key=key).learn(months[:100])
    with pytest.raises(InputError, match=r"no row with .* of row 100, row 101"):
        model.unlearn(months[95:102])
    assert n_rows(model) == 100


@pytest.mark.parametrize("make", [Hierarchical, ELLA])
def test_a_learner_that_keeps_no_rows_refuses_by_name(make, months):
    model = Model(make(), key="month").learn(months[:100])
    with pytest.raises(InputError, match=f"first: row 90.*{make.__name__} cannot replace"):
        model.learn(months[90:].assign(y=1))
    with pytest.raises(InputError, match=f"{make.__name__} cannot unlearn"):
        model.unlearn(months[:1])
    assert model.learner.n_updates == 5


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("year", "task 'a', row 0 and row 5 have the same 'year'"),
        ("task", "key has only the task"),
        ("y", "both the key and the target"),
        ("note", "row 0.*every row needs a key"),
    ],
)
def test_a_key_that_is_none_is_refused(key, message, months):
    with pytest.raises(InputError, match=message):
        Model(key=key).learn(months.assign(year=months.month // 12, note="", y=months.index))


def test_a_row_number_is_no_feature_and_a_move_is_refused(months):
    months["number"] = months.index
    model = Model(key="number").learn(months)
    assert [each.name for each in model.encoding.features] == ["month", "x"]
    moved = months[:1].assign(task="b")
    with pytest.raises(InputError, match=r"1 row under another task.*unlearn them first"):
        model.learn(moved)
    assert n_rows(model.unlearn(months[:1]).learn(moved)) == 150


def test_keys_are_text_and_another_spelling_is_refused(months):
    months["id"] = [f"01.{step + 1}" for step in months.month]
    model = Model(key="id", ignore="id").learn(months[:45]).learn(months[45:])
    assert n_rows(model) == 150
    with pytest.raises(InputError, match="45 rows with the same values under another key"):
        model.learn(months[:45].assign(id=months.id.str[1:]))


def test_files_of_a_few_discrete_rows_are_all_learned(tmp_path):
    for name, n in (("1", 6), ("2", 9)):
        (tmp_path / f"{name}.csv").write_text("task,v,y\n" + "a,A,0\nb,B,1\n" * n)
    assert n_rows(Model().learn(read_table(tmp_path / "*.csv"))) == 30


@quiet
def test_rows_are_still_known_once_a_third_class_has_come(months):
    months["y"] = np.where(months.index > 140, "mid", np.where(months.x > 0, "high", "low"))
    model = Model().learn(months[:100]).learn(months[100:])
    assert len(model.prepare(months)) == 0


@quiet
def test_a_column_that_was_empty_is_filled_in_under_the_key(months):
    model = Model(key="month").learn(months.assign(x=np.nan)).learn(months)
    assert (model.predict(months)["prediction"] - months.y).std() < 1.1
    assert n_rows(model) == 150


def test_a_save_over_another_jobs_work_is_refused(months, tmp_path):
    Model(Isolated()).learn(months[:50]).save(tmp_path)
    first, second = load(tmp_path), load(tmp_path / "model.pt")
    (leftover := tmp_path / ".model.pt.0123456789ab.partial").touch()
    for rows in (months[50:70], months[70:100]):
        first.learn(rows).save(tmp_path)
    with pytest.raises(InputError, match=r"has changed since.*Load it again"):
        second.learn(months[100:120]).save(tmp_path)
    assert n_rows(load(tmp_path)) == 100
    assert not leftover.exists()
    second.save(tmp_path, overwrite=True)
    assert n_rows(load(tmp_path)) == 70
