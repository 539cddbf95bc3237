import gzip
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import assert_same, csv, encoded
from torch_lifelong import Model, load
from torch_lifelong.data.io.write import write_table
from torch_lifelong.data.parse.cells import Column, Locale, read_numbers
from torch_lifelong.data.read import Reader, read_table
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Isolated

SAVED_AS = {
    "plain": csv,
    "tabs": lambda t: csv(t, sep="\t"),
    "semicolons and decimal commas": lambda t: csv(t, sep=";", decimal=","),
    "mark and CRLF": lambda t: "\ufeff" + csv(t, lineterminator="\r\n"),
    "title and blank rows": lambda t: "Sales, by shop\n\n" + csv(t).replace("\n", "\n,,,\n", 3),
    "spaces and capitals": lambda t: csv(t.rename(columns=str.upper)).replace(",", " , "),
    "empty last column": lambda t: csv(t).replace("\n", ",\n"),
    "rows that end in a comma": lambda t: csv(t).replace("\n", ",\n").replace(",\n", "\n", 1),
    "a break in a name": lambda t: csv(t.rename(columns={"shop": "\nshop"})),
    "joined files": lambda t: csv(t[:50]) + csv(t[50:]),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_text_as_people_save_it_gives_the_clean_result(way, shops, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[way](shops).encode())
    assert_same(encoded(read_table(tmp_path / "t.csv", ["shop", "sold"])), encoded(shops))


def test_other_formats_give_the_clean_result(shops, tmp_path):
    shops.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(csv(shops).encode()))
    for name in ("t.parquet", "t.csv.gz"):
        assert_same(encoded(read_table(tmp_path / name)), encoded(shops))
    np.savez(tmp_path / "t.npz", x=shops[["price"]], y=shops.sold, task=shops.shop.to_numpy(str))
    arrays = Model(Isolated()).tasks(read_table(tmp_path / "t.npz"))
    assert_same(arrays, encoded(shops, features=["price"]))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("t.csv", b"", "has no rows"),
        ("t.csv", b"shop,sold\n", "has no rows"),
        ("t.csv", "shop,sold\nKöln,1".encode("cp1252"), "data.encoding"),
        ("t.csv", b"shop,sold\na,1\nb,2,3\n", "row 3 has more cells"),
        ("t.parquet", b"shop,sold", "Cannot read"),
        ("t.npz", b"shop,sold", "Cannot read"),
    ],
)
def test_an_unreadable_file_is_named(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=message) as error:
        read_table(tmp_path / name, ["shop", "sold"])
    assert name in str(error.value)


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_named(encoding, tmp_path):
    (tmp_path / "t.csv").write_text("shop,sold\nleeds,1")
    with pytest.raises(InputError, match=f"t.csv': '{encoding}' is not a known text encoding"):
        read_table(tmp_path / "t.csv", encoding=encoding)


def test_a_failed_look_up_is_not_blamed_on_the_encoding(tmp_path, monkeypatch):
    (tmp_path / "t.csv").touch()
    monkeypatch.setattr(Reader, "by_ending", lambda self, path: {}["header"])
    with pytest.raises(InputError, match=r"^Cannot read '.*t\.csv': 'header'$"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(("advice", "ending"), [("", ""), ("Give a price", " Give a price.")])
def test_the_caller_chooses_the_advice_for_a_cell_that_is_not_a_number(advice, ending):
    with pytest.raises(InputError) as error:
        Locale().numbers(Column(pd.Series(["1", "cheap"], name="cost")), advice=advice)
    assert str(error.value) == f"Column 'cost', row 1: 'cheap' is not a number.{ending}"


@pytest.mark.parametrize(
    ("cell", "message"), [("cheap", "row 5: 'cheap' is not a number"), ("inf", "not a finite")]
)
def test_a_bad_cell_is_named_with_its_row(cell, message, shops):
    shops = shops.astype(str)
    shops.loc[5, "price"] = cell
    with pytest.raises(InputError, match=f"'price'.*{message}"):
        encoded(shops)


@given(st.lists(st.floats(-1e90, 1e90), min_size=1))
def test_numbers_survive_being_written(values):
    assert read_numbers(Column(pd.Series(map(repr, values))), None).tolist() == values


def test_numbers_as_people_type_them():
    typed = pd.Series(["1,234.5", "$3", "50%", "(2)", "\u22121", " 1 000 ", "N/A"])
    assert np.array_equal(
        read_numbers(Column(typed), None), [1234.5, 3, 0.5, -2, -1, 1000, np.nan], True
    )
    with pytest.raises(InputError, match="decimal comma or a thousands comma"):
        read_numbers(Column(pd.Series(["1,234", "12"])), None)
    assert read_numbers(Column(pd.Series(["1,234", "1.000"])), ",").tolist() == [1.234, 1000]


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%a, %d %b %Y",
        "%Y-%m-%d %H:%M:%S UTC",
    ],
)
def test_dates_are_understood(spelling, shops):
    days = pd.Series(pd.date_range("2024-01-01", periods=len(shops)))
    expected = encoded(shops.assign(day=range(len(shops))))
    for column in (days, days.dt.strftime(spelling)):
        assert torch.allclose(encoded(shops.assign(day=column))[0].x, expected[0].x)


def test_dates_that_could_be_either_way_need_the_option_or_an_earlier_table(shops):
    unclear, clear = (shops.assign(day=["02/03/2024", day] * 60) for day in ("1/4/24", "13/4/24"))
    with pytest.raises(InputError, match=r"'day', row 0.*data.dates"):
        encoded(unclear)
    iso = shops.assign(day=["2024-02-03", "2024-01-04"] * 60)
    assert_same(encoded(unclear, dates="month_first"), encoded(iso))
    model = Model(Isolated(), "shop", "sold").learn(clear)
    iso = shops.assign(day=["2024-03-02", "2024-04-01"] * 60)
    assert_same(model.tasks(unclear), model.tasks(iso))
    with pytest.raises(InputError, match="'4/14/24' is not a date"):
        encoded(shops.assign(day=["13/4/24", "4/14/24"] * 60))


def test_numbered_rows_and_stray_remarks_are_no_features(shops):
    extra = shops.assign(orderId=shops.index + 1000, Remarks=["ask Jo", "late", *[""] * 118])
    with pytest.warns(InputWarning, match="identifier"):
        assert_same(encoded(extra), encoded(shops))
    assert encoded(extra, features=["orderId"])[0].width == 1


def test_what_is_guessed_or_left_out_is_counted(shops):
    shops["id"] = [f"row-{row}" for row in shops.index]
    shops.loc[[1, 2], "price"] = np.nan
    shops.loc[3, "sold"] = np.nan
    with pytest.warns(InputWarning) as caught:
        tasks = encoded(shops)
    said = " ".join(str(warning.message) for warning in caught)
    for part in ("1 rows have no", "'id' looks like an identifier", "'price' is missing in 2 rows"):
        assert part in said
    assert (sum(map(len, tasks)), tasks[0].x.shape[1]) == (119, 3)


def test_labels_are_shared_only_if_tasks_draw_from_one_set(shops):
    shared = encoded(shops.assign(sold=np.array(list("abcdefgh"))[shops.index % 8]))
    assert {task.classes for task in shared} == {tuple("abcdefgh")}
    own = encoded(shops.assign(sold=shops.shop + shops.region))
    assert {len(task.classes) for task in own} == {2}


def test_labels_are_shared_where_tasks_favour_one_but_now_and_then_show_another():
    labels = [
        [usual] * 9 + [usual if task % 2 else "a"] for task, usual in enumerate("abcdefgh" * 3)
    ]
    table = pd.DataFrame({"task": np.repeat(range(24), 10), "x": range(240), "y": np.ravel(labels)})
    assert {task.classes for task in Model().tasks(table)} == {tuple("abcdefgh")}


def test_text_that_looks_like_a_formula_is_written_inert(tmp_path):
    write_table(pd.DataFrame({"=a": ["=1+1", "-5", "@x", "ok"], "b": -1}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "'=a,b\n'=1+1,-1\n-5,-1\n'@x,-1\nok,-1\n"


def test_na_is_not_a_class_and_a_duration_is_a_number(shops):
    shops["sold"] = ["NA", *["yes", "no"] * 59, "NA"]
    with pytest.warns(InputWarning, match="2 rows have no"):
        task = encoded(shops.assign(price=pd.to_timedelta(shops.price, "h")))[0]
    assert (task.classes, task.x.shape[1]) == (("no", "yes"), 3)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.parquet"])
def test_a_written_table_reads_back(name, shops, tmp_path):
    write_table(shops, tmp_path / name)
    assert_same(encoded(read_table(tmp_path / name)), encoded(shops))


def read(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    return read_table(tmp_path / "t.csv", ["shop"])


def test_a_point_between_semicolons_follows_training_or_is_refused(tmp_path):
    model = Model(Isolated(), "shop", "sold", scale=False)
    later = "shop;price;sold\na;950;1\na;1.200;2\na;1.300;3"
    with pytest.raises(InputError, match=r"row 3: '1.200'.*data.decimal"):
        model.learn(read(later, tmp_path))
    model.learn(read(later + ",5", tmp_path)).save(tmp_path)
    assert load(tmp_path).tasks(read(later, tmp_path))[0].x[:, 0].tolist() == [950, 1200, 1300]


def test_an_ignored_column_does_not_set_the_decimal_mark(tmp_path):
    table = read('shop,x,options,sold\na,1.250,"1,2",1\na,2.500,3,2\na,3.125,3,3', tmp_path)
    assert encoded(table, ignore=["options"], scale=False)[0].x.max() == 3.125


def test_odd_dates_and_durations(shops):
    def values(*cells, **settings):
        table = shops[: len(cells)].assign(shop="a", price=cells)
        return encoded(table, features=["price"], scale=False, **settings)[0].x[:, 0].tolist()

    with pytest.raises(InputError, match="year_first"):
        values("70-01-15", "70-02-01", "71-01-02")
    assert values("70-01-15", "70-02-01", "71-01-02", dates="year_first") == [14, 31, 366]
    assert values("1970-02", "Mar 1970", "9999-12-31") == [31, 59, 2_932_896]
    assert values("01:30:00", "1 days 00:00:01", "0:00:02") == [5400, 86_401, 2]


def test_a_tasks_name_does_not_depend_on_the_other_rows(shops):
    shops["shop"] = [1.0, 1.5, 2.0] * 40
    model = Model(Isolated(), "shop", "sold").learn(shops.astype(str))
    with warnings.catch_warnings(action="error"):
        assert model.predict(shops[::3]).equals(model.predict(shops)[::3])
    assert model.learner.names == ["1.0", "1.5", "2.0"]
