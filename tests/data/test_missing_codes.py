"""Codes for missing values are never learned as numbers, and real numbers are left alone."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.tables import assert_same, encoded, model_of
from torch_lifelong import load
from torch_lifelong.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
RANDOM, N_ROWS = np.random.default_rng(0), 200
COLUMNS = {
    "age": RANDOM.integers(18, 91, N_ROWS),
    "answer": RANDOM.integers(1, 6, N_ROWS),
    "income": np.exp(RANDOM.normal(10.5, 0.7, N_ROWS)).round(),
    "celsius": RANDOM.normal(10, 8, N_ROWS).round(1),
    "profit": RANDOM.normal(0, 2000, N_ROWS).round(),
}
NOISE, IS_GAP = RANDOM.normal(size=N_ROWS), np.arange(N_ROWS) % 10 == 3


def table_of(cells, role="a"):
    noise = NOISE[: len(cells)]
    return pd.DataFrame({"shop": "s", "a": noise, "sold": noise}).assign(**{role: cells})


def with_code(name, code):
    return [
        code if is_gap else value
        for value, is_gap in zip(COLUMNS[name].tolist(), IS_GAP, strict=True)
    ]


@pytest.mark.parametrize("role", ["a", "sold"])
@pytest.mark.parametrize(
    ("name", "code"),
    [
        *(("age", code) for code in (-1, -9, 999, "--", "X", "n.a.", "Unknown", "\u2014")),
        *(("answer", code) for code in (99, -9, 98, "--")),
        *(("income", code) for code in (-1, -999, 9_999_999, "..")),
        *(("celsius", code) for code in (-99.9, -9999, float(np.float32(999.9)))),
        ("profit", -999),
    ],
)
def test_a_clear_code_is_an_empty_cell(name, code, role):
    coded, clean = (table_of(with_code(name, each), role) for each in (code, np.nan))
    assert_same(encoded(coded), encoded(clean))
    model = model_of(table_of(COLUMNS[name], role))
    assert_same(model.tasks(coded), model.tasks(clean))


@pytest.mark.parametrize("form", ["{}%", "{} kg", "${}"])
def test_a_code_is_found_among_cells_with_units(form):
    coded, clean = (
        table_of([form.format(cell) if cell else code for cell in with_code("age", None)])
        for code in ("-999", "")
    )
    assert_same(encoded(coded), encoded(clean))


@pytest.mark.parametrize("role", ["a", "sold"])
@pytest.mark.parametrize(("name", "code"), [("answer", -1), ("celsius", 99)])
def test_an_unclear_code_is_refused_until_the_user_decides(name, code, role):
    table = table_of(cells := with_code(name, code), role)
    with pytest.raises(InputError, match=rf"data.missing=\[{code}\].*data.missing={{{role}:\[\]}}"):
        encoded(table)
    assert_same(encoded(table, missing=[code]), encoded(table_of(with_code(name, np.nan), role)))
    (task,) = encoded(table, missing={role: []}, scale=False)
    assert (task.y if role == "sold" else task.x[:, 0]).tolist() == cells


@pytest.mark.parametrize("role", ["a", "sold"])
@pytest.mark.parametrize(
    "cells",
    [
        [*COLUMNS["age"][3:], 99, 99, 99],
        np.arange(N_ROWS) % 30 - 1,
        np.arange(N_ROWS) % 3 - 1,
        np.resize([5, 9, 19, 29, 99], N_ROWS),
        np.resize([9.99, 14.99, 99.99], N_ROWS),
        np.resize([-1, 0.5, 1, 2], N_ROWS),
        [*COLUMNS["profit"][2:], -999, 9999],
        [*np.tanh(NOISE[20:]), *[-1] * 20],
        [*np.exp(1.5 + NOISE[1:] / 1.5).round(), 99],
    ],
)
def test_real_numbers_are_kept(cells, role):
    (task,) = encoded(table_of(cells, role), scale=False)
    assert (task.y if role == "sold" else task.x[:, 0]).tolist() == list(cells)


def test_a_single_record_is_judged_by_training(tmp_path):
    model_of(table_of(with_code("age", -1))).save(tmp_path)
    model = load(tmp_path)
    for predict in (model.predictor(), lambda record: model.predict([record]).iloc[0]):
        empty, *coded, old, older = (
            predict({"shop": "s", "a": cell})["prediction"]
            for cell in (None, -1, -999, "--", 98, 99)
        )
        assert coded == pytest.approx([empty] * 3)
        assert (older - empty) / (old - empty) == pytest.approx(1.02, abs=0.01)
        with pytest.raises(InputError, match="'999' may be a code"):
            predict({"shop": "s", "a": 999})


def test_a_code_that_first_comes_in_a_later_table_is_remembered():
    model = model_of(table_of(COLUMNS["age"])).learn(
        table_of(with_code("age", 999)).assign(shop="t")
    )
    assert model.encoding.features[0].codes == (999,)


def test_a_code_in_the_target_of_a_few_rows_is_refused():
    model = model_of(table_of(COLUMNS["age"], "sold"))
    for cells in ([-999], [40, 9999, 50]):
        with pytest.raises(InputError, match="may be a code"):
            model.learn(table_of(cells, "sold"))


@pytest.mark.parametrize(
    ("form", "code"),
    [("%Y-%m-%d", "9999-12-31"), ("%Y-%m-%d", "0000-00-00"), ("%Y%m%d", "0"), ("%Y%m%d", "--")],
)
def test_a_code_among_dates_is_an_empty_cell(form, code):
    days = pd.date_range("2024-01-01", periods=N_ROWS).strftime(form)
    coded, clean = (table_of(days.where(~IS_GAP, cell)) for cell in (code, ""))
    assert_same(encoded(coded), encoded(clean))


def test_an_exported_program_takes_codes_as_empty_cells():
    plan = model_of(table_of(with_code("age", 999))).encoding.plan.for_torch()
    empty, *coded, real = plan.encode(torch.tensor([[np.nan, 999, -999, 99]]).double())[0].tolist()
    assert coded == [empty, empty] != [real, real]
