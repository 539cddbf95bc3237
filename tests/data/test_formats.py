import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import assert_same, csv, encoded
from torch_lifelong import Limits, Model
from torch_lifelong.data.io.write import write_table
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Isolated

ROLES = ["shop", "sold"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def grid(table):
    return [list(table.columns), *table.to_numpy(object).tolist()]


def save(table, path):
    if path.suffix == ".xlsx":
        workbook(path, data=grid(table))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_dict("records")))
    else:
        write_table(table, path)
    return path


NAMES = st.sampled_from(["007", "7", "NA", "null", "a,b", 'say "hi"', "two\nlines", "名前", "1e3"])
NUMBERS = st.integers(-(10**9), 10**9).map(lambda thousandths: thousandths / 1000)


@pytest.mark.parametrize("ending", [".csv", ".csv.xz", ".parquet", ".jsonl", ".xlsx"])
@given(rows=st.lists(st.tuples(NAMES, NUMBERS, NUMBERS), min_size=1, max_size=12))
def test_any_table_survives_a_round_trip(ending, rows, tmp_path_factory):
    table = pd.DataFrame(rows, columns=["shop", "price", "sold"])
    read = read_table(save(table, tmp_path_factory.mktemp("t") / f"t{ending}"), ROLES)
    assert_same(encoded(read, kind="regression"), encoded(table, kind="regression"))


@pytest.mark.parametrize("ending", [".csv", ".parquet", ".jsonl", ".xlsx"])
def test_a_numbered_task_has_one_name_in_every_format(ending, tmp_path):
    table = pd.DataFrame({"shop": pd.array([7, 123456789012345, 7], "Int64"), "sold": [1, 2, 3]})
    tasks = encoded(read_table(save(table, tmp_path / f"t{ending}"), ROLES))
    assert [task.name for task in tasks] == ["7", "123456789012345"]


def test_a_workbook_may_have_notes_a_title_and_margins(shops, tmp_path):
    rows = [["Sales"], [], *([None, *row] for row in grid(shops))]
    rows.insert(9, [])
    path = workbook(tmp_path / "t.xlsx", notes=[["Read me", "first"]], sales=rows)
    # Numbers that are held as numbers have no decimal mark to mistake.
    assert_same(encoded(read_table(path, ROLES), decimal="comma"), encoded(shops))
    rows[20][2] = "#DIV/0!"
    with pytest.raises(InputError, match="'price', row 21"):
        encoded(read_table(workbook(path, sales=rows), ROLES))


def test_json_may_be_nested_compressed_or_a_list(shops, tmp_path):
    records = [{"item": {"price": row.pop("price")}, **row} for row in shops.to_dict("records")]
    lines = "\r\n".join(map(json.dumps, records)) + "\r\n\r\n"
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "t.json").write_text(json.dumps(records, indent=1))
    for name in ("t.jsonl.gz", "t.json"):
        assert_same(encoded(read_table(tmp_path / name)), encoded(shops))
    (tmp_path / "t.jsonl").write_text(lines.replace("}\r\n", "\r\n", 3).replace("\r", "}", 2))
    with pytest.raises(InputError, match="line 3 is not JSON"):
        read_table(tmp_path / "t.jsonl")


def test_a_glob_joins_files_in_order_and_leaves_out_copies(shops, tmp_path):
    save(shops[:40], tmp_path / "day2.csv")
    save(shops[40:80].rename(columns=str.upper).iloc[:, ::-1], tmp_path / "day10.parquet")
    save(shops[80:].assign(note="x"), tmp_path / "day11.xlsx")
    save(shops[:40], tmp_path / "day12 (copy).csv")
    with pytest.warns(InputWarning, match=r"rows of .*copy"):
        table = read_table(tmp_path / "day*", ROLES)
    assert table.note.fillna("").tolist() == [""] * 80 + ["x"] * 40
    assert_same(encoded(table, ignore=["note"]), encoded(shops))


def test_a_fault_among_several_files_names_its_file(shops, tmp_path):
    save(shops, tmp_path / "a.csv")
    save(shops[:1].assign(price="cheap"), tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"row 2 of '.*b.csv': 'cheap'"):
        encoded(read_table(tmp_path / "*.csv", ROLES))
    save(shops.drop(columns="sold"), tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"no column 'sold' in '.*b.csv'"):
        read_table(tmp_path / "*.csv", ROLES)


def test_an_archive_must_hold_one_table(shops, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "litter")
        archive.writestr("a.csv", csv(shops))
    assert len(read_table(tmp_path / "t.zip")) == len(shops)
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("b.csv", csv(shops))
    with pytest.raises(InputError, match="holds 2 files"):
        read_table(tmp_path / "t.zip")


@pytest.mark.parametrize("ending", [".csv.gz", ".csv.zip", ".parquet", ".xlsx"])
def test_the_limit_is_on_the_decompressed_size(ending, tmp_path):
    path = save(pd.DataFrame({"shop": ["a long name"] * 5000, "sold": 1}), tmp_path / f"t{ending}")
    limit = Limits(file_gb=1.1e-9 * path.stat().st_size)
    with pytest.raises(InputError, match=r"limits.file_gb"):
        read_table(path, ROLES, limits=limit)


@pytest.mark.parametrize("ending", [".csv.gz", ".csv.xz", ".csv.zip", ".parquet", ".xlsx"])
def test_a_file_that_was_cut_off_is_refused(ending, shops, tmp_path):
    path = save(shops, tmp_path / f"t{ending}")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="Cannot read"):
        read_table(path, ROLES)


def test_cumulative_files_with_different_decimal_marks_count_each_row_once(shops, tmp_path):
    shops[:50].to_csv(tmp_path / "1.csv", index=False, sep=";", decimal=",")
    save(shops[:90], tmp_path / "2.xlsx")
    save(shops, tmp_path / "3.csv")
    with pytest.warns(InputWarning, match="140 of 260 rows"):
        rows = Model(Isolated(), *ROLES).rows_to_learn(read_table(tmp_path / "*"), repeats=False)
    assert_same(encoded(rows), encoded(shops))


def test_a_number_that_a_workbook_shows_with_zeros_keeps_them(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", data=[ROLES, [7, 1], [7, 2]]))
    book["data"]["A2"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ROLES)["shop"].tolist() == ["007", "7"]
