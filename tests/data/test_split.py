import inspect

import pandas as pd
import pytest

from tests.support.configs import configured
from torch_lifelong import Model
from torch_lifelong.data.split import Rule
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Isolated
from torch_lifelong.runs.data import split


def parts(table, validate=False, **rule):
    """Split a table, and return the rows of each side."""
    table = table.assign(sold=table.index)
    model = Model(Isolated(), "shop", "sold", features=["price"])
    data = split(model, table, test_fraction=0.25, rule=Rule(**rule), validate=validate)
    return [table.loc[[int(y) for task in side for y in task.y]] for side in data[:2]]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_split_by_time_holds_out_each_tasks_latest_rows(as_text, shops):
    shops["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(shops.index * 7 % 40, "D")
    table = shops.assign(day=shops.day.dt.strftime("%d/%m/%Y")) if as_text else shops
    train, test = (shops.loc[side.index] for side in parts(table, time="day"))
    assert len(train) + len(test) == len(shops)
    assert 20 < len(test) <= 30
    assert (train.groupby("shop").day.max() < test.groupby("shop").day.min()).all()

    train, test = parts(table, time="day", after="2024-01-30")
    assert set(test.index) == set(shops.index[shops.day > "2024-01-30"])
    learned, scored = parts(table, validate=True, time="day", after="2024-01-30")
    assert {*learned.index, *scored.index} == set(train.index)


def test_a_group_is_never_on_both_sides(shops):
    train, test = parts(shops.assign(customer=shops.index % 16), group="customer")
    assert (train.customer.nunique(), test.customer.nunique()) == (12, 4)
    assert not set(train.customer) & set(test.customer)


def test_a_column_may_mark_the_held_out_rows(shops):
    shops["part"] = ["Train", "Train", "Test"] * 40
    assert set(parts(shops, column="part")[1].index) == set(range(2, 120, 3))
    with pytest.raises(InputError, match=r"data.split.test.*'Train', 'Test'"):
        parts(shops, column="part", test=["holdout"])
    with pytest.warns(InputWarning, match="only held-out rows.*'york'"):
        assert not len(parts(shops, column="shop", test="york")[1])


def test_a_row_with_no_time_is_named(shops):
    with pytest.raises(InputError, match="'day', row 119"):
        parts(shops.assign(day=[*range(119), None]), time="day")


def test_the_defaults_in_python_are_those_of_the_commands():
    data = configured("")["data"]
    defaults = {name: each.default for name, each in inspect.signature(split).parameters.items()}
    shared = defaults.keys() - {"model", "table", "test", "rule", "seed", "origin", "grow"}
    assert {key: defaults[key] for key in shared} == {key: data[key] for key in shared}


def test_the_column_that_marks_held_out_rows_is_no_feature(shops):
    model = Model(Isolated(), "shop", "sold")
    table = shops.assign(part=["train", "train", "test"] * 40)
    data = split(model, table, rule=Rule(column="part"))
    assert model.encoding.names == ["price", "region = north", "region = south"]
    assert [sum(map(len, side)) for side in (data.train, data.test)] == [80, 40]


def test_arrays_are_cut_into_tasks_and_split():
    arrays = {"x": [[row] for row in range(40)], "y": list("abcd") * 10}
    data = split(Model(Isolated()), arrays, ways=2)
    assert [(len(task), len(task.classes)) for task in data.train] == [(16, 2)] * 2
