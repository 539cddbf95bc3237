"""Telling repeated rows from new ones when there is no key, and whole nightly feeds."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, load
from torch_lifelong.data.dedup import seen
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")

# Each draws the columns of n rows. A fixed design repeats after every `night` rows.
KINDS = {
    "measured": lambda r, n, night: {"x": r.normal(size=n), "y": r.normal(size=n)},
    "counts": lambda r, n, night: {"y": r.poisson(20, n)},
    "trial": lambda r, n, night: {"x": r.choice(["A", "B"], n), "y": r.binomial(1, 0.3, n)},
    "rare": lambda r, n, night: {"x": r.choice(["A", "B"], n), "y": r.binomial(1, 0.01, n)},
    "labels": lambda r, n, night: {"x": r.normal(size=n), "y": r.binomial(1, 0.5, n)},
    "design": lambda r, n, night: {
        "x": np.resize(r.normal(size=night), n),
        "y": r.binomial(1, 0.2, n),
    },
    "prices": lambda r, n, night: {"x": (x := r.integers(200, size=n)), "y": np.sin(x).round(3)},
    "ratings": lambda r, n, night: {"x": r.integers(300, size=n), "y": r.integers(1, 6, n)},
}


def feed(kind, n_tasks, per_task, *, dated, seed=0, n_days=10):
    """Return rows in order of their day, and the number of rows in a day."""
    night = n_tasks * per_task
    index = np.arange(night * n_days)
    rows = pd.DataFrame(KINDS[kind](np.random.default_rng(seed), len(index), night))
    if dated:
        rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(index // night, "D")
    return rows.assign(task=index % n_tasks), night


def new_rows(model, table):
    """Return the rows that a model takes as new, and note them as learned without the work."""
    prepared = model.pipeline.prepare(table)
    model.pipeline.adopt(prepared)
    model.pipeline.commit(prepared, prepared.rows.groups.names)
    return prepared.rows.rows


def blank(**settings):
    return Model(Hierarchical(), kind="regression", **settings)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (30, 1), (2, 10), (1, 200)], ids=str)
def test_fresh_rows_are_never_dropped_or_refused(kind, shape):
    rows, night = feed(kind, *shape, dated=False)
    model, ends = blank(), [0, *range(4 * night, len(rows) + 1, night)]
    for start, stop in pairwise(ends):
        assert len(new_rows(model, rows[start:stop])) == stop - start


@pytest.mark.parametrize("kind", ["trial", "rare", "counts"])
def test_a_second_batch_of_the_same_day_is_fresh(kind):
    rows, night = feed(kind, 3, 20, dated=True)
    model = blank(time="day")
    for start in range(0, 5 * night, night // 2):
        assert len(new_rows(model, rows[start : start + night // 2])) == night // 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3, 1), (4, 10)], ids=str)
@pytest.mark.parametrize("order", ["oldest first", "shuffled"])
def test_a_dated_window_gives_each_row_once(kind, shape, order):
    rows, night = feed(kind, *shape, dated=True)
    model, taken = blank(), []
    for start in range(0, 4 * night, night):
        window = rows[start : start + 7 * night]
        taken.append(
            new_rows(
                model, window.sample(frac=1, random_state=0) if order == "shuffled" else window
            )
        )
    assert sorted(pd.concat(taken).index) == list(rows.index)


@pytest.mark.parametrize("kind", ["measured", "counts", "trial", "labels", "prices", "ratings"])
def test_an_undated_window_is_known_by_the_order_of_its_rows(kind):
    rows, night = feed(kind, 2, 50, dated=False)
    model = blank()
    taken = [
        new_rows(model, rows[start : start + 7 * night]) for start in range(0, 4 * night, night)
    ]
    assert list(pd.concat(taken).index) == list(rows.index)


@pytest.mark.parametrize(
    ("kind", "dated", "n_tasks"),
    [("measured", False, 1), ("labels", False, 3), ("counts", True, 1), ("trial", True, 3)],
)
def test_a_small_retried_update_is_left_out(kind, dated, n_tasks):
    rows, night = feed(kind, n_tasks, 1, dated=dated)
    model = blank()
    new_rows(model, rows[:-night])
    assert [len(new_rows(model, rows[-night:])) for _ in range(2)] == [night, 0]


def test_an_overlap_whose_rows_cannot_be_told_apart_is_refused():
    rows, _ = feed("ratings", 10, 10, dated=False)
    model, window = blank().learn(rows[:600]), rows[100:700].sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"which are new.*data\.key.*data\.repeats=true"):
        model.learn(window)
    assert model.learn(window, repeats=True).learner.frame.value.n_rows == 1200


@pytest.mark.parametrize(("kind", "dated"), [("counts", True), ("measured", False)])
def test_a_correction_within_an_overlap_needs_a_key_or_unlearning(kind, dated):
    rows, _ = feed(kind, 6, 1, dated=dated)
    model, later = Model().learn(rows[:48]), rows.assign(y=rows.y + 7 * (rows.index == 30))[6:]
    with pytest.raises(InputError, match=r"another target in 1 row \(first: row 30\).*data\.key"):
        model.learn(later)
    assert model.unlearn(rows[30:31]).learn(later).learner.schedule.n_rows == 60


def test_beyond_the_hashes_that_are_kept_only_whole_tables_are_told(monkeypatch):
    monkeypatch.setattr(seen, "HASHED_ROWS", 0)
    monkeypatch.setattr(seen, "LATEST_ROWS", 20)
    rows, _ = feed("measured", 2, 10, dated=False)
    model = blank().learn(rows[:100])
    with pytest.raises(InputError, match=r"data\.key"):
        model.learn(rows[10:120])
    assert list(new_rows(model, rows[:120]).index) == list(range(100, 120))
    assert list(new_rows(model, rows[90:140]).index) == list(range(120, 140))


@pytest.mark.parametrize(("kind", "dated"), [("measured", False), ("counts", True)])
def test_files_that_overlap_each_other_count_once(kind, dated, tmp_path):
    rows, night = feed(kind, 4, 1, dated=dated)
    for day in range(4):
        rows[day * night : (day + 7) * night].to_csv(tmp_path / f"{day}.csv", index=False)
    assert len(new_rows(blank(), read_table(tmp_path / "*.csv"))) == len(rows)


def test_rows_with_exact_twins_can_be_learned_on_request():
    random = np.random.default_rng(0)
    days = np.repeat(pd.date_range("2024-01-01", periods=60), 10)
    rows = pd.DataFrame({"task": np.arange(600) % 10, "day": days, "x": random.normal(size=600)})
    rows["y"] = rows.x + random.normal(size=600)
    windows = pd.concat([rows[start : start + 140] for start in (0, 10, 20)])
    assert Model(time="day").learn(windows).score(rows[180:220]) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_nightly_feed_ends_with_the_model_of_one_clean_call(seed, tmp_path):
    """Even seeds have a key and corrections. Every feed overlaps, is retried and gains a column."""
    random, key = np.random.default_rng(seed), () if seed % 2 else "day"
    truth, night = feed("measured", 6, 1, dated=True, seed=seed, n_days=30)
    promo = random.integers(2, size=len(truth))
    truth["promo"] = np.where(truth.index >= 15 * night, np.array(["no", "yes"])[promo], None)
    truth["y"] += 2 * truth.x + truth.task + 5 * (truth.promo == "yes")
    model, day = Model(key=key, time="day"), 0
    while day < 30:
        start, day = max(day - random.integers(12), 0), min(day + random.integers(3, 9), 30)
        rows = np.arange(start * night, day * night)
        if key:
            truth.loc[random.choice(rows, 2), "y"] += random.normal()
        table = truth.loc[random.permutation(rows)].dropna(axis=1, how="all")
        for _ in range(random.integers(1, 3)):
            model.learn(table).save(tmp_path)
            model = load(tmp_path)
    clean = Model(key=key, time="day").learn(truth)
    for name in clean.learner.names:
        kept, expected = (each.learner.rows_of(name).y.sort().values for each in (model, clean))
        assert kept.tolist() == expected.tolist()
    np.testing.assert_allclose(model.predict(truth), clean.predict(truth), atol=1e-3)


@pytest.mark.parametrize("key", ["day", ()])
def test_rows_under_another_spelling_of_their_task_are_refused(key):
    rows, _ = feed("measured", 3, 1, dated=True)
    model = blank(key=key).learn(rows.assign(task=rows.task.add(1).map("00{}".format))[:24])
    stripped = rows.assign(task=rows.task + 1)  # as a spreadsheet saves them
    with pytest.raises(
        InputError, match="Task '1' has rows that the model has learned under '001'"
    ):
        model.learn(stripped)
    assert len(model.learn(stripped[24:]).learner.names) == 6
