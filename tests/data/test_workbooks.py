"""Merged cells, a sheet for each month, and a column for each period."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.support.tables import assert_same, encoded, rows_learned
from torch_lifelong import load
from torch_lifelong.data.headings import period_in
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError, InputWarning

ROLES = ["shop", "sold"]


def book(path, sheets):
    with pd.ExcelWriter(path / "t.xlsx") as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False)
    return path / "t.xlsx"


def merged(path, rows, *ranges):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in ranges:
        workbook.active.merge_cells(cells)
    workbook.save(path / "t.xlsx")
    return path / "t.xlsx"


def months(table):
    return {"Jan": table[:40], "Feb": table[40:80], "Mar": table[80:]}


def test_cells_that_are_merged_down_rows_fill_them(shops, tmp_path):
    shops = shops.sort_values(["region", "shop"])[["region", "shop", "price", "sold"]]
    shops.set_index(["region", "shop", "price"]).to_excel(tmp_path / "t.xlsx")
    assert_same(encoded(read_table(tmp_path / "t.xlsx", ROLES)), encoded(shops))


def test_a_merged_title_or_note_fills_nothing(tmp_path):
    rows = [["Sales"], ["shop", "price", "sold"], ["a", 1, 2], [None, None, 3], ["Source: us"]]
    table = read_table(merged(tmp_path, rows, "A1:C1", "A3:A4", "A5:C5"), ROLES)
    assert table.astype("string").fillna("").to_numpy().tolist() == [
        ["a", "1", "2"],
        ["a", "", "3"],
        ["Source: us", "", ""],
    ]


@pytest.mark.parametrize(
    ("expect", "last", "names"),
    [
        (ROLES, "sold", ["shop", "price", "size", "cost", "sold"]),
        ((), "sold", ["shop", "price", "size", "cost", "sold"]),
        (["shop", "Out price"], "price", ["shop", "In price", "size", "cost", "Out price"]),
    ],
)
def test_headings_that_span_columns_make_one_header(expect, last, names, tmp_path):
    rows = [["Sales"], ["shop", "In", None, "Out"], [None, "price", "size", "cost", last]]
    path = merged(tmp_path, [*rows, ["a", 1, 2, 3, 4]], "A1:E1", "A2:A3", "B2:C2", "D2:E2")
    assert read_table(path, expect).to_dict("list") == dict(
        zip(names, [["a"], [1], [2], [3], [4]], strict=True)
    )


def test_a_pivot_with_two_levels_of_headings_melts(tmp_path):
    long = pd.DataFrame({"shop": list("aabb"), "year": ["2023", "2024"] * 2})
    long = long.assign(price=[1, 2, 3, 4], sold=[5, 6, 7, 8])
    wide = long.pivot(index="shop", columns="year")
    for table in (wide, wide.swaplevel(axis=1).sort_index(axis=1)):
        table.to_excel(tmp_path / "t.xlsx")
        melted = read_table(tmp_path / "t.xlsx", ROLES, melt="year")
        assert melted.to_dict("list") == long.to_dict("list")


def test_sheets_with_the_expected_columns_are_joined(shops, tmp_path):
    others = {"notes": pd.DataFrame({"Read me": ["first"]}), "list": shops[["shop", "region"]]}
    path = book(tmp_path, others | months(shops))
    assert_same(encoded(read_table(path, ROLES)), encoded(shops))
    assert_same(encoded(read_table(path, ROLES, sheet="Mar")), encoded(shops[80:]))
    assert_same(encoded(read_table(path, ROLES, sheet=["Feb", "Mar"])), encoded(shops[40:]))
    with pytest.raises(InputError, match="no sheet 'Apr'"):
        read_table(path, ROLES, sheet=["Feb", "Apr"])
    (tmp_path / "t.csv").write_text("shop,price,region,sold\nyork,cheap,north,1")
    with pytest.raises(InputError, match=r"row 2 of '.*t.csv'"):
        encoded(table := read_table(tmp_path / "t.*", ROLES))
    assert table.index[-1][1] == "41 of sheet 'Mar'"


SUMMARIES = {
    "all rows": lambda t: t.sort_values("shop"),
    "the best rows": lambda t: t.nlargest(10, "sold"),
    "a copy": lambda t: t[:40],
    "sums": lambda t: t.groupby("shop", as_index=False).sold.sum(),
    "means": lambda t: t.groupby("shop", as_index=False).sold.mean().round(2),
}


@pytest.mark.parametrize("summary", SUMMARIES)
def test_a_summary_sheet_doubles_no_row(summary, shops, tmp_path):
    path = book(tmp_path, months(shops) | {"Year": SUMMARIES[summary](shops)})
    with pytest.warns(InputWarning, match="sheet 'Year'"):
        assert_same(encoded(read_table(path, ROLES)), encoded(shops))


def test_two_summary_sheets_double_no_row(shops, tmp_path):
    summaries = {name: SUMMARIES[name](shops) for name in ("sums", "all rows")}
    with pytest.warns(InputWarning, match="sheet '(sums|all rows)'"):
        table = read_table(book(tmp_path, summaries | months(shops)), ROLES)
    assert_same(encoded(table), encoded(shops))


def test_sheets_whose_rows_recur_by_chance_are_all_kept(tmp_path):
    month = pd.DataFrame({"shop": list("abcdef"), "sold": [0, 0, 1, 0, 0, 0]})
    assert len(read_table(book(tmp_path, dict.fromkeys("ABC", month)), ROLES)) == 18


@pytest.mark.parametrize("name", ["test", "Budget 2025", "Summary"])
def test_a_sheet_of_another_kind_is_not_joined_unasked(name, shops, tmp_path):
    path = book(tmp_path, {"Sales": shops[:90], name: shops[90:]})
    with pytest.raises(InputError, match=rf"'{name}' may not belong.*data.sheet"):
        read_table(path, ROLES)
    assert len(read_table(path, ROLES, sheet=["Sales", name])) == 120


def test_a_sheet_may_name_the_task(shops, tmp_path):
    path = book(tmp_path, {name: rows.drop(columns="shop") for name, rows in shops.groupby("shop")})
    assert read_table(path, ["sheet", "sold"]).sheet.tolist() == sorted(shops.shop)


@pytest.mark.parametrize(
    "headings",
    [
        "2022|2023|2024",
        "Jan|February|Mar.",
        "Jan-24|Feb 2024|2024-03",
        "Q1 2024|2024Q2|Q3",
        "week 1|W02|2024-W03",
        "FY22|FY2023|FY2024/25",
        "2024-01-01|2/1/2024|3 Jan 2024",
    ],
)
def test_a_column_for_each_period_is_melted(headings, tmp_path):
    periods = headings.split("|")
    rows = [["a", 9, 1, 2, 3, 6], ["b", 8, 4, 5, 6, 15]]
    wide = pd.DataFrame(rows, columns=["shop", "area 2020", *periods, "Total"])
    wide.to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"no column 'sold'.*data.melt"):
        encoded(read_table(tmp_path / "t.parquet", ROLES))
    with pytest.warns(InputWarning, match="totals are left out: 'Total'"):
        table = read_table(tmp_path / "t.parquet", ROLES, melt="when")
    assert table.to_dict("list") == {
        "shop": list("aaabbb"),
        "area 2020": [9, 9, 9, 8, 8, 8],
        "when": periods * 2,
        "sold": [1, 2, 3, 4, 5, 6],
    }


def test_headings_that_are_no_periods_must_be_listed(tmp_path):
    assert not any(map(period_in, ["x1", "market", "price", "decimal", "size 12", "co2"]))
    (path := tmp_path / "t.csv").write_text("shop,early,late\na,1,2")
    with pytest.raises(InputError, match="columns:"):
        read_table(path, ROLES, melt="when")
    table = read_table(path, melt={"name": "when", "value": "n", "columns": ["early", "late"]})
    assert table.to_dict("list") == {"shop": ["a", "a"], "when": ["early", "late"], "n": ["1", "2"]}
    path.write_text("shop,Jan,Feb,Mar,Q1\na,1,2,3,6")
    with pytest.raises(InputError, match="'Mar', 'Q1' differ in length"):
        read_table(path, ROLES, melt="when")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
@pytest.mark.parametrize("engine", ["memory", "arrow"])
def test_the_commands_melt(engine, command, tmp_path):
    years = [str(year) for year in range(2010, 2022)]
    sold = np.arange(4)[:, None] * 10 + np.arange(12) + np.random.default_rng(0).random((4, 12))
    wide = pd.DataFrame(sold, pd.Index(list("abcd"), name="shop"), years)
    wide[years[:10]].to_csv("old.csv")
    wide[years[10:]].to_csv("new.csv")
    wide[years[10:]][:1].to_csv("wrong.csv")
    command(
        "train",
        "data.path=old.csv data.task=shop data.target=sold data.melt=year out=m",
        f"data.test_fraction=0 engine={engine}",
    )
    with pytest.raises(SystemExit, match=r"data\.melt"):
        command("predict", f"model=m data.path=new.csv out=p.csv engine={engine}")
    command("predict", f"model=m data.path=new.csv data.melt=year out=p.csv engine={engine}")
    predicted = pd.read_csv("p.csv")
    assert predicted.sold.tolist() == pytest.approx(sold[:, 10:].ravel())
    assert (predicted.prediction - predicted.sold).abs().max() < 3
    command("update", f"model=m data.path=new.csv data.melt=year engine={engine}")
    command("forget", "model=m data.path=wrong.csv data.melt=year out=fewer")
    assert rows_learned(load("fewer")) == {"a": 10, "b": 12, "c": 12, "d": 12}
