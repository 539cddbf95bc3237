"""Models whose tasks lie in a store beside `model.pt`."""

import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest

from tests.support.processes import PATIENCE, SERVER
from tests.support.tables import chain, model_of, rows_learned
from torch_lifelong import Model, load
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Auto, Isolated
from torch_lifelong.model.persist import storage
from torch_lifelong.utils import store
from torch_lifelong.utils.files import sole_writer
from torch_lifelong.utils.store_layer import Layer, LayerWriter

SAVED = Path(__file__).parents[1] / "saved"
OLD, NIGHT = chain(), chain(8, 5, seed=1, first=56)


def files(folder):
    return sorted(each.suffix for each in folder.iterdir() if not each.name.startswith("."))


@pytest.fixture
def stored(tmp_path):
    model_of(OLD).save(tmp_path / "m", store=True)
    return tmp_path / "m"


@pytest.mark.parametrize(
    "file", sorted({*SAVED.glob("*/*.pt")} - {*SAVED.glob("*/stored*")}), ids=lambda file: file.stem
)
def test_any_saved_model_moves_to_a_store_and_goes_on_as_it_would_have(file, tmp_path):
    own_rows = file.with_suffix(".rows.csv")
    rows = pd.read_csv(own_rows if own_rows.exists() else file.parent / "rows.csv")
    whole = load(file)
    load(file).save(tmp_path, store=True)
    new = pd.concat([rows[:9].assign(shop="new"), rows[:3]], ignore_index=True)
    if key := whole.targets.first.columns.key:
        new = new.drop_duplicates(["shop", *key])
    load(tmp_path).learn(new, repeats=True).save(tmp_path)
    load(tmp_path).save(tmp_path / "back.pt")
    expected = whole.learn(new, repeats=True).predict(rows)
    for model in (load(tmp_path), load(tmp_path / "back.pt")):
        pd.testing.assert_frame_equal(model.predict(rows), expected)
        assert model.targets.first.learner.names == whole.targets.first.learner.names


def test_a_small_model_is_one_file_and_a_large_one_gets_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "STORED_TASKS", 60)
    (model := model_of(OLD)).save(tmp_path)
    assert files(tmp_path) == [".pt"]
    model.learn(NIGHT).save(tmp_path)
    model.save(tmp_path / "one" / "whole.pt")
    del model
    assert files(tmp_path / "one") == [".pt"]
    assert ".sqlite" in files(tmp_path)
    (model := load(tmp_path)).save(tmp_path, store=False)
    assert files(tmp_path) == ["", ".pt"]
    assert len(pickle.loads(pickle.dumps(model)).learner.names) == 64


@pytest.mark.parametrize("learner", [None, Isolated, Auto])
def test_an_update_reads_and_writes_only_the_tasks_that_it_touches(learner, tmp_path, monkeypatch):
    model_of(chain(400, 5), learner and learner()).save(tmp_path, store=True)
    read, written = [], []
    read_records, add = Layer._read, LayerWriter.add

    def reading(layer, number, positions, has_values):
        read.extend(positions if number and has_values else ())
        return read_records(layer, number, positions, has_values=has_values)

    def writing(writer, table, records, size, is_whole):
        written.extend(records := list(records))
        add(writer, table, records, size, is_whole=is_whole)

    monkeypatch.setattr(Layer, "_read", reading)
    monkeypatch.setattr(LayerWriter, "add", writing)
    model = load(tmp_path).learn(chain(2, 3, seed=1, first=399))
    model.save(tmp_path)
    model.predict(OLD[:2])
    # `hierarchical` re-reads 15 older tasks for each that it learns singly.
    assert 0 < len(written) < 45
    assert 0 < len(read) < 110


def test_a_reader_keeps_the_model_that_it_opened(stored):
    reader, expected = load(stored), model_of(OLD).predict(OLD)
    for seed in (1, 2):
        load(stored).learn(chain(seed=seed)).save(stored)
    model_of(NIGHT).save(stored, store=True)
    pd.testing.assert_frame_equal(reader.predict(OLD), expected)
    assert len(load(stored).learner.names) == 8


def test_a_reader_does_not_wait_for_a_writer(stored, monkeypatch):
    finish, found = LayerWriter.finish, []

    def reading_meanwhile(*arguments):
        finish(*arguments)
        found.append(rows_learned(load(stored)))

    monkeypatch.setattr(LayerWriter, "finish", reading_meanwhile)
    load(stored).learn(NIGHT).save(stored)
    assert found
    assert all(each == OLD.shop.value_counts().to_dict() for each in found)


def test_a_second_writer_is_refused_and_can_save_elsewhere(stored, tmp_path):
    first, second = load(stored).learn(NIGHT), load(stored).learn(chain(1, first=99))
    first.save(stored)
    with pytest.raises(InputError, match="has changed since"):
        second.save(stored)
    second.save(tmp_path / "other")
    assert (len(load(stored).learner.names), len(load(tmp_path / "other").learner.names)) == (
        64,
        61,
    )


def test_the_update_command_waits_for_another_writer(stored, command, capsys):
    NIGHT.to_csv("night.csv", index=False)
    is_held = threading.Event()

    def write():
        with sole_writer(stored / "model.pt"):
            is_held.set()
            load(stored).learn(chain(1, first=99)).save(stored)

    (other := threading.Thread(target=write)).start()
    is_held.wait()
    command("update", f"model={stored} data.path=night.csv")
    other.join()
    assert "65 tasks, of which 4 are new" in capsys.readouterr().out
    command("update", f"model={stored} data.path=night.csv")
    assert "No row is new" in capsys.readouterr().out


def die_in(module, name, folder):
    """Update a model, and be killed once a function has run."""
    work = getattr(
        owner := {"store": store, "storage": storage, "writer": LayerWriter}[module], name
    )
    model = load(folder).learn(NIGHT)

    def fatal(*arguments):
        if name != "_commit":
            work(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, fatal)
    model.save(folder)


@pytest.mark.parametrize(
    ("module", "name", "is_done"),
    [("storage", "_commit", False), ("writer", "finish", False), ("store", "write", True)],
)
@pytest.mark.filterwarnings("ignore:.*came in an earlier table")
def test_a_killed_writer_loses_nothing_and_no_row_counts_twice(stored, module, name, is_done):
    (writer := SERVER.Process(target=die_in, args=(module, name, stored))).start()
    writer.join(PATIENCE)
    assert writer.exitcode == -signal.SIGKILL
    before, after = model_of(OLD), model_of(OLD).learn(NIGHT)
    pd.testing.assert_frame_equal(
        load(stored).predict(OLD), (after if is_done else before).predict(OLD)
    )
    load(stored).learn(NIGHT).save(stored)
    assert rows_learned(load(stored)) == rows_learned(after)
    assert not {".pending", ".partial"} & set(files(stored))


def test_damage_and_a_missing_or_foreign_store_are_named(stored, tmp_path):
    (path,) = stored.glob("*.sqlite")
    shutil.copytree(stored, tmp_path / "old")
    load(stored).learn(NIGHT).save(stored)
    shutil.copy(stored / "model.pt", tmp_path / "old")
    with pytest.raises(InputError, match="from another save"):
        load(tmp_path / "old")
    path.write_bytes(path.read_bytes().replace(b'"float64",[4]', b'"float32",[4]'))
    with pytest.raises(InputError, match="checksum"):
        load(stored).predict(OLD)
    path.write_bytes(b"no database" * 999)
    with pytest.raises(InputError, match="damaged"):
        load(stored)
    path.unlink()
    with pytest.raises(InputError, match="is missing"):
        load(stored)


@pytest.mark.parametrize("learner", [None, Auto])
def test_a_forgotten_task_leaves_the_file(learner, tmp_path):
    model_of(chain(9, 9).replace("s3", "Secret"), learner and learner()).save(tmp_path, store=True)
    load(tmp_path).forget("Secret").save(tmp_path)
    assert not any(b"ecret" in each.read_bytes() for each in tmp_path.iterdir())
    assert len(load(tmp_path).learner.names) == 8


def test_a_stored_model_still_knows_spellings_and_keys(tmp_path):
    table = chain(9, 9).replace("s3", "Leeds").assign(id=range(81))
    Model(task="shop", target="sold", key="id").learn(table).save(tmp_path, store=True)
    with pytest.warns(InputWarning, match="differ from known tasks only in case"):
        load(tmp_path).learn(chain(1, 3).assign(shop="LEEDS", id=[-1, -2, -3]))
    with pytest.warns(InputWarning, match="replace the earlier ones"):
        load(tmp_path).learn(table[:1].assign(sold=7.5)).save(tmp_path)
    assert 7.5 in load(tmp_path).learner.rows_of(table.shop[0]).y
    assert sum(rows_learned(load(tmp_path)).values()) == 81
