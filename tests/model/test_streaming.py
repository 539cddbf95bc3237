"""Tables read a piece at a time, against the same tables in memory."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.support.tables import chain, csv, model_of, rmse, rows_learned
from torch_lifelong import load
from torch_lifelong.data.large.chunks import Files
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated
from torch_lifelong.testing.fixtures import expect_same, saved

pytestmark = pytest.mark.usefixtures("small_pieces")
TABLE, LATER = chain(), chain(seed=1)
COUNTS = TABLE.shop.value_counts().to_dict()
TRAIN = "data.task=shop data.target=sold learner=hierarchical"


def written(table, path):
    table.to_parquet(path, row_group_size=200) if path.suffix == ".parquet" else table.to_csv(
        path, index=False
    )
    return path


@pytest.mark.parametrize("make", [Hierarchical, ELLA, Isolated, Auto])
def test_a_shuffled_file_gives_the_model_that_memory_does(make, tmp_path):
    model = model_of(written(TABLE, tmp_path / "t.parquet"), make())
    assert rows_learned(model) == COUNTS
    assert rmse(model, LATER) == pytest.approx(rmse(model_of(TABLE, make()), LATER), rel=0.005)
    model.save(tmp_path / "m")
    pd.testing.assert_frame_equal(load(tmp_path / "m").predict(LATER), model.predict(LATER))


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.csv.zip", "t.parquet"])
def test_chunks_make_up_the_table_that_is_read_at_once(name, tmp_path):
    table = TABLE.assign(
        note=["two\nlines", "", "x,y"] * 600, big=pd.array([2**60 + 1, None] * 900)
    )
    path = written(table, tmp_path / name)
    chunks = [chunk for _, chunk in Files(path).chunks()]
    assert len(chunks) > 3
    pd.testing.assert_frame_equal(pd.concat(chunks).astype(str), read_table(path).astype(str))


@pytest.mark.slow
def test_a_file_as_it_is_saved_gives_the_clean_ones_model(tmp_path):
    header, *lines = csv(TABLE, sep=";", decimal=",").splitlines()
    rows = [f"{line};" for line in lines]
    text = "\r\n".join(["Sales", "", header, *rows[:900], "", header, *rows[900:]])
    (tmp_path / "t.csv").write_text(text, "utf-8-sig")
    found, clean = (
        model_of(each) for each in (tmp_path / "t.csv", written(TABLE, tmp_path / "c.csv"))
    )
    assert rows_learned(found) == COUNTS
    assert rmse(found, LATER) == pytest.approx(rmse(clean, LATER), rel=0.002)


@pytest.mark.slow
def test_several_files_may_order_and_spell_their_columns_differently(tmp_path):
    written(TABLE[:900], tmp_path / "1.csv")
    written(TABLE[900:].iloc[:, ::-1].rename(columns=str.upper), tmp_path / "2.csv")
    model = model_of(str(tmp_path / "*.csv"))
    assert rows_learned(model) == COUNTS
    found = model.predict(str(tmp_path / "*.csv"))
    assert found.index[-1] == (str(tmp_path / "2.csv"), 901)
    pd.testing.assert_frame_equal(found.reset_index(drop=True), model.predict(TABLE))


def test_a_value_in_one_row_of_all_is_part_of_the_encoding(tmp_path):
    table = TABLE.assign(sold=0)
    table.loc[1777, ["region", "sold"]] = "east", 1
    table.loc[1555, "sold"] = 2
    encoding = model_of(written(table, tmp_path / "t.parquet"), ELLA()).encoding
    assert "region = east" in encoding.names
    assert encoding.target.kind == "regression"


def test_a_task_larger_than_a_piece_keeps_its_rows_in_order(tmp_path):
    model = model_of(written(TABLE.assign(shop="only"), tmp_path / "t.parquet"), Isolated())
    assert model.learner.rows["only"].y.tolist() == TABLE.sold.tolist()


@pytest.mark.slow
def test_a_large_task_is_searched_whole_for_repeats_or_else_refused(tmp_path, monkeypatch):
    cycle = pd.concat([TABLE[:50].assign(shop="big")] * 40)
    table = pd.concat([TABLE[:900], TABLE.assign(shop="only"), cycle], ignore_index=True)
    path, counts = written(table, tmp_path / "t.parquet"), table.shop.value_counts().to_dict()
    with pytest.warns(InputWarning, match="came in an earlier table"):
        assert rows_learned(model_of(table).learn(path)) == counts
    monkeypatch.setattr("torch_lifelong.data.large.local.WHOLE_TASK", 2)
    model = model_of(path)
    assert rows_learned(model) == counts
    with pytest.raises(InputError, match="too many rows here to be searched"):
        model.learn(path)


@pytest.mark.slow
def test_one_date_settles_the_order_for_all_pieces(tmp_path):
    days = pd.Series([f"{1 + row % 12:02}/{1 + row % 7:02}/2024" for row in range(1800)])
    model = model_of(TABLE.assign(day=days.mask(days.index == 0, "01/31/2024")))
    table = TABLE.assign(day=days.mask(days.index == 1555, "31/01/2024"))
    found = model.predict(written(table, tmp_path / "t.csv"))
    pd.testing.assert_frame_equal(found.reset_index(drop=True), model.predict(table))


@pytest.mark.slow
def test_files_of_other_types_and_a_partitioned_folder_are_predicted(command):
    model_of(TABLE).save("a")
    written(TABLE[:900].assign(price=1, extra=0), Path("1.parquet"))
    written(TABLE[900:], Path("2.parquet"))
    command("predict", "model=a data.path=?.parquet out=out.parquet engine=arrow")
    found = pd.read_parquet("out.parquet")
    assert found.price.tolist() == [1] * 900 + TABLE.price[900:].tolist()
    assert found.extra.isna().tolist() == [False] * 900 + [True] * (len(TABLE) - 900)
    TABLE.to_parquet("hive", partition_cols=["shop"])
    assert rows_learned(model_of("hive")) == COUNTS


def test_a_run_goes_on_though_the_scored_tasks_have_no_new_rows(command, monkeypatch):
    monkeypatch.setattr("torch_lifelong.model.large.source.HOLDOUT_ROWS", 100)
    model_of(TABLE).save("a")
    written(pd.concat([TABLE, LATER[LATER.shop == "s7"]]), Path("t.parquet"))
    command("train", "model=a data.path=t.parquet engine=arrow out=b")
    assert rows_learned(load("b")) == COUNTS | {"s7": 60}


@pytest.mark.slow
def test_a_file_that_comes_again_is_known_and_said_so_once(tmp_path):
    model = model_of(written(TABLE, tmp_path / "t.parquet"))
    with pytest.warns(
        InputWarning, match="of the table's pieces.*came in an earlier table"
    ) as caught:
        model.learn(written(pd.concat([TABLE, LATER]), tmp_path / "more.parquet"))
    assert len(caught) == 1
    assert rows_learned(model) == dict.fromkeys(COUNTS, 60)


@pytest.mark.slow
def test_a_bad_cell_in_any_piece_is_named_and_changes_nothing(tmp_path):
    model = model_of(chain(9, 9, first=100))
    before = saved(model.learner)
    for row in (5, 777, 1799):
        table = TABLE.astype({"price": str})
        table.loc[row, "price"] = "1e999"
        with pytest.raises(InputError, match=f"'price', row {row + 2}:"):
            model.learn(written(table, tmp_path / "t.csv"))
        expect_same(before, saved(model.learner), "some pieces were learned")
    model.learn(written(TABLE, tmp_path / "t.csv"))
    assert rows_learned(model).items() >= COUNTS.items()


@pytest.mark.slow
@pytest.mark.parametrize("out", ["p.parquet", "p.csv.gz"])
def test_the_commands_stream_what_is_large(command, monkeypatch, out):
    monkeypatch.setattr("torch_lifelong.data.large.chunks.LARGE", 10_000)
    monkeypatch.setattr("torch_lifelong.model.large.source.HOLDOUT_ROWS", 200)
    written(TABLE, Path("t.parquet"))
    command("train", TRAIN, "data.path=t.parquet out=a")
    summary = json.loads(Path("a/summary.json").read_text())
    assert (summary["n_tasks"], summary["n_tasks_in_model"]) == (6, 60)
    assert not list(Path("a").rglob("*.ckpt"))
    assert summary["score"] < summary["baselines"]["pooled"]["score"]
    assert rows_learned(load("a")) == COUNTS
    command("update", "model=a data.path=t.parquet")
    assert rows_learned(load("a")) == COUNTS
    command("predict", f"model=a data.path=t.parquet out={out}")
    found = pd.read_parquet(out) if "parquet" in out else pd.read_csv(out)
    pd.testing.assert_frame_equal(found, TABLE.join(load("a").predict(TABLE)), check_dtype=False)


@pytest.mark.parametrize(
    "setting", ["data.split.time=price", "data.order=rows", "curriculum=random"]
)
def test_what_needs_the_whole_table_is_refused_by_name(command, setting):
    with pytest.raises(SystemExit, match=f"{setting[:10]}.* needs the whole table"):
        command("train", TRAIN, "data.path=t.csv engine=arrow", setting)


def test_an_update_streams_even_a_small_file_if_that_engine_is_chosen(command, monkeypatch):
    table = chain(4, 10)
    model_of(table[:20]).save("a")
    table[20:].to_csv("later.csv", index=False)
    monkeypatch.setattr("torch_lifelong.data.large.chunks.CHUNK_CELLS", 10**6)
    monkeypatch.delattr("torch_lifelong.data.large.chunks.Files.read")
    command("update", "model=a data.path=later.csv engine=arrow")
    assert rows_learned(load("a")) == table.shop.value_counts().to_dict()
