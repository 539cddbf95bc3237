"""What travels with a table, and how often its columns are parsed."""

import pickle
from collections import Counter

import pandas as pd
import pytest

from tests.support.tables import assert_same, encoded, model_of
from torch_lifelong import Model
from torch_lifelong.data.encode import levels
from torch_lifelong.data.parse import cells, dates, quantities
from torch_lifelong.data.read import read_table
from torch_lifelong.data.sources import from_arrays, read_folder
from torch_lifelong.data.table import Source, source_of
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.extractors import ConvNet
from torch_lifelong.learners import Isolated


@pytest.mark.parametrize(
    "attrs",
    [
        {"aliases": {"york": "leeds"}},
        {"notation": "scientific"},
        {"input": "region"},
        {"own_labels": True},
        {"array_width": 7},
        {"separator": ";"},
        {"folder": None},
        {"_source": Source(input="region")},
    ],
    ids=lambda attrs: next(iter(attrs)),
)
def test_a_users_attrs_are_never_read(attrs, shops):
    plain = pd.concat({"a": shops, "b": shops}).assign(price=["1.200", "2.500", "3.100"] * 80)
    marked = plain.copy()
    marked.attrs = attrs
    found, expected = model_of(marked), model_of(plain)
    assert found.encoding == expected.encoding
    assert found.predict(marked).equals(expected.predict(plain))
    assert marked.attrs == attrs


def test_attrs_do_not_move_the_images_of_a_table(photos):
    table, model = read_folder(photos), Model(Isolated(), extractor=ConvNet(8))
    table.attrs["folder"] = "holidays"
    assert model.learn(table).learner.names == ["007", "7", "leeds"]


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t[t.task != "7"],
        lambda t: t.sample(frac=1, random_state=0).reset_index(drop=True),
        lambda t: t.groupby(["task", "y"]).head(2),
        lambda t: t.assign(source="camera").iloc[:, ::-1].copy(),
        lambda t: pd.concat([t[:12], t[24:]]),
        lambda t: pickle.loads(pickle.dumps(t)),
    ],
)
def test_a_frame_keeps_its_source(change, photos):
    table = change(read_folder(photos))
    assert isinstance(table, pd.DataFrame)
    assert source_of(table) == Source(str(photos), input="x", own_labels=True)
    model = Model(Isolated(), "site", "colour", extractor=ConvNet(8)).learn(table)
    assert set(model.predict(table).prediction) <= {"red", "green", "blue"}


def test_frames_of_different_sources_join_to_one_with_none():
    narrow, wide = (from_arrays({"x": [[0] * width]}) for width in (1, 2))
    assert source_of(pd.concat([narrow, wide])) == Source()


def test_a_part_of_the_rows_to_learn_keeps_their_decimal_mark(tmp_path):
    (tmp_path / "t.csv").write_text("shop;price;sold\na;1.200;1\na;1.300;2\na;2,5;3")
    table, model = read_table(tmp_path / "t.csv"), Model(Isolated(), "shop", "sold", scale=False)
    with pytest.raises(InputError, match=r"data\.decimal"):
        model.tasks(table[:2])
    rows = model.rows_to_learn(table, repeats=False)
    assert model.notation(rows[:2]).decimal == ","
    assert model.tasks(rows[:2])[0].x[:, 0].tolist() == [1200, 1300]


def test_rows_that_were_noted_by_hand_are_known_again(shops):
    model = Model(Isolated(), "shop", "sold")
    rows = model.rows_to_learn(shops, repeats=False)
    assert_same(model.tasks(rows), encoded(shops))
    model.note_learned(rows, ["york", "leeds", "hull"])
    with pytest.warns(InputWarning, match="40 of 120 rows"):
        assert set(model.rows_to_learn(shops, repeats=False).shop) == {"007", "7", "NA", "Köln"}


@pytest.mark.filterwarnings("ignore:60 of 120 rows")
def test_each_column_is_parsed_once_in_a_call(shops, monkeypatch):
    counts = Counter()

    def count(module, name):
        def counted(column, *settings):
            counts[name, column.name] += 1
            return parse(column, *settings)

        parse = getattr(module, name)
        monkeypatch.setattr(module, name, counted)

    for each in (
        (cells, "trimmed"),
        (quantities, "read_numbers"),
        (dates, "days"),
        (levels, "_levels"),
    ):
        count(*each)
    table = shops.assign(day=pd.date_range("2024-01-01", periods=120)).astype(str)
    inputs = [("read_numbers", "price"), ("days", "day"), ("_levels", "region")]
    inputs += [("trimmed", name) for name in table]
    model = Model(Isolated(), "shop", "sold")
    for rows in (table[:60], table):  # the second repeats the first
        model.learn(rows)
        assert counts == dict.fromkeys([*inputs, ("read_numbers", "sold")], 1)
        counts.clear()
    model.predict(table)
    assert counts == dict.fromkeys(inputs, 1)
