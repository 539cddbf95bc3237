"""Rows that are nearly equal: fresh ones are learned, and earlier ones never count twice."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.model.test_overlap import blank, feed, new_rows
from torch_lifelong import Model, load
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
SAVED = Path(__file__).parents[1] / "saved"
TIMES = {
    "minutes": pd.date_range("2026-03-01", periods=20, freq="1min"),
    "milliseconds": pd.date_range("2026-03-01", periods=20, freq="1ms"),
    "Unix seconds": 1_772_323_201 + np.arange(20),
    "fractions": 1_772_323_201.125 + np.arange(20) / 4,
}


@pytest.mark.parametrize("times", TIMES)
def test_a_steady_reading_is_new_at_each_time(times):
    rows = pd.DataFrame({"task": [*"abc"] * 20, "at": TIMES[times].repeat(3)})
    rows["y"] = [20.37, 18.41, 23.96] * 20
    model = blank(time="at")
    assert [len(new_rows(model, part)) for _, part in rows.groupby("at")] == [3] * 20
    assert len(new_rows(model, rows[30:])) == 0


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_correction_of_one_in_fifty_million_replaces_the_row(column):
    amounts = 5e7 + 1000.0 * np.arange(20)
    rows = pd.DataFrame({"task": [*"ab"] * 10, "k": range(20), "x": amounts, "y": amounts})
    model = Model(key="k").learn(rows)
    rows.loc[0, column] += 1
    assert list(model.prepare(rows).rows.index) == [0]


def test_a_copy_in_single_precision_is_recognised():
    rows, _ = feed("measured", 3, 2, dated=True)
    rows["x"] *= 1e9
    assert len(blank().learn(rows).prepare(rows.astype({"x": "float32", "y": "float32"}))) == 0


@pytest.mark.parametrize("name", ["auto_roles", "stored_roles"])
def test_a_model_of_format_2_knows_its_rows_beside_new_ones(name, tmp_path):
    for part in (SAVED / "2").glob(f"{name}[.-]*"):
        shutil.copy(part, tmp_path)
    rows, model = pd.read_csv(tmp_path / f"{name}.rows.csv"), load(tmp_path / f"{name}.pt")
    assert len(model.prepare(rows)) == 0
    time = model.columns.time
    later = rows.assign(**{time: pd.to_datetime(rows[time]) + pd.Timedelta(days=999, minutes=1)})
    model.learn(later).save(tmp_path / f"{name}.pt")
    model = load(tmp_path / f"{name}.pt")
    assert len(model.prepare(rows)) == len(model.prepare(later)) == 0


CHANGES = {
    "export date": lambda rows, night: rows.assign(exported=f"2024-03-1{night}"),
    "row number": lambda rows, night: rows.assign(n=range(len(rows))),
    "rounding": lambda rows, night: rows.assign(ratio=(rows.x / 3).round(6 - night)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("as_files", [False, True])
def test_a_window_in_which_one_column_differs_is_refused(change, dated, as_files, tmp_path):
    rows, night = feed("measured", 4, 1, dated=dated)
    first, second = (CHANGES[change](rows[n * night : (n + 7) * night], n) for n in (0, 1))
    model, fresh = blank(), second[-night:]
    if as_files:
        first.to_csv(tmp_path / "1.csv", index=False)
        second.to_csv(tmp_path / "2.csv", index=False)
        second = read_table(tmp_path / "*.csv")
    else:
        model.learn(first)
    with pytest.raises(InputError, match=r"other features in 2\d rows.*data\.key.*data\.repeats"):
        model.learn(second)
    assert len(new_rows(model, fresh)) == night


def test_the_same_targets_for_wholly_other_features_are_new():
    rows, _ = feed("measured", 3, 1, dated=False)
    assert len(new_rows(blank().learn(rows), rows.assign(x=rows.x + 0.1))) == 30


def test_a_list_of_prices_is_new_each_week():
    rows, _ = feed("measured", 4, 1, dated=False)
    model = blank()
    assert [len(new_rows(model, rows.assign(week=week))) for week in (1, 2, 3, 3)] == [40] * 3 + [0]


def test_a_column_that_came_late_tells_rows_apart():
    rows, _ = feed("measured", 4, 1, dated=False)
    model, later = blank().learn(rows[:20]), rows[20:]
    tables = [later.assign(week=1), later.assign(week=2), later.assign(week=2), later]
    assert [len(new_rows(model, table)) for table in tables] == [20, 20, 0, 0]
    assert len(new_rows(model, rows[:20].assign(week=1))) == 0


@pytest.mark.parametrize("settings", [{}, {"ignore": "order_id"}], ids=str)
def test_an_identifier_tells_rows_apart_unless_it_numbers_each_export(settings):
    rows, _ = feed("measured", 4, 1, dated=False)
    model = blank(**settings)
    tables = (rows.assign(order_id=range(start, start + 40)) for start in (1000, 2000, 2000))
    assert [len(new_rows(model, table)) for table in tables] == [40, 40, 0]
    model = blank(**settings)
    windows = (rows[start : start + 30].assign(order_id=range(30)) for start in (0, 10))
    assert [len(new_rows(model, window)) for window in windows] == [30, 10]


LATE_CELLS = {
    "number": lambda z: z,
    "percent": lambda z: [f"{each}%" for each in z],
    "duration": lambda z: [f"01:{each:02}" for each in z],
    "date": lambda z: pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(z, "h"),
    "category": lambda z: np.where(z > 25, "High", "Low"),
}


@pytest.mark.parametrize("kind", LATE_CELLS)
def test_an_absent_column_is_no_correction(kind):
    rows, _ = feed("measured", 2, 2, dated=False)
    rows = rows.assign(k=range(40), z=LATE_CELLS[kind](np.arange(40) * 7 % 50))
    model = Model(key="k").learn(rows[:10].drop(columns="z")).learn(rows[10:])
    before = model.learner.rows_of("0").x
    resent = rows[10:].drop(columns="z")
    resent.loc[38, "y"] = 9.0
    assert list(model.prepare(resent).rows.index) == [38]
    after = model.learn(resent).learner.rows_of("0")
    np.testing.assert_allclose(after.x, before, atol=1e-12)
    assert after.y[-1] == 9


def survey(seed, n_rows):
    """Rows of several answers, none of which looks measured. A few are equal by chance."""
    random = np.random.default_rng(seed)
    answers = random.integers(4, size=(n_rows, 6))
    return pd.DataFrame(answers, columns=[*"abcde", "y"]).assign(task=np.arange(n_rows) % 2)


@pytest.mark.parametrize("n_rows", [5, 10])
def test_a_small_retry_is_left_out_though_earlier_rows_have_twins(n_rows):
    rows, model = survey(0, 300), blank()
    assert rows[:-10].duplicated().any()
    tables = rows[:-n_rows], rows[-n_rows:], rows[-n_rows:]
    assert [len(new_rows(model, table)) for table in tables] == [300 - n_rows, n_rows, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_window_of_answers_counts_once_and_fresh_answers_all_count(seed):
    rows, model = survey(seed, 30), blank()
    assert [len(new_rows(model, rows[start : start + 20])) for start in (0, 10)] == [20, 10]
    rows, model = survey(seed, 300), blank()
    assert sum(len(new_rows(model, rows[at : at + 30])) for at in range(0, 300, 30)) == 300
