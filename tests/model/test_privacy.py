"""What a model leaves on disk: after forgetting, to other users, and after a run is stopped."""

import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import PATIENCE, SERVER
from tests.support.tables import chain, model_of, rows_learned
from torch_lifelong import load
from torch_lifelong.data.large import local
from torch_lifelong.learners import ELLA, Auto, Hierarchical
from torch_lifelong.model.large import engines
from torch_lifelong.model.persist import storage
from torch_lifelong.utils.files import write_text
from torch_lifelong.utils.permissions import Permissions

ROWS = chain(6, 8).replace("s3", "Secret").assign(id=range(48))
SECRET = ROWS[ROWS.shop == "Secret"]
NIGHT = chain(2, 4, seed=1, first=4).assign(id=range(100, 108))


def on_disk(folder, values):
    held = b"".join(file.read_bytes() for file in folder.iterdir())
    return sum(np.float64(value).tobytes() in held for value in values)


def modes(folder):
    files = (file for file in folder.iterdir() if file.stat().st_size)
    return {stat.S_IMODE(file.stat().st_mode) for file in files}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.filterwarnings("ignore:.*replace the earlier")
@pytest.mark.parametrize("is_spilled", [False, True])
@pytest.mark.parametrize(
    "erase",
    [
        lambda model: model.forget("Secret"),
        lambda model: model.unlearn(SECRET[:3]),
        lambda model: model.learn(SECRET[:3].assign(sold=[1.5, 2.5, 3.5])),
    ],
    ids=["forget", "unlearn", "replace"],
)
def test_erased_rows_leave_the_files_while_a_reader_has_them_open(
    erase, is_spilled, tmp_path, monkeypatch
):
    model_of(ROWS, Auto(), key="id").save(tmp_path, store=True)
    load(tmp_path).learn(NIGHT).save(tmp_path)
    reader, model = load(tmp_path), load(tmp_path)
    assert on_disk(tmp_path, SECRET.sold[:3]) == 3
    erase(model)
    if is_spilled:
        monkeypatch.setattr(storage, "SPILLED_BYTES", 0)
        storage.spill(model.pipeline.task_maps())
    model.save(tmp_path)
    assert on_disk(tmp_path, SECRET.sold[:3]) == 0
    assert rows_learned(load(tmp_path)) == rows_learned(model)
    assert reader.learner.rows_of("Secret").y.tolist() == SECRET.sold.tolist()


@pytest.mark.parametrize("learner", [Auto, Hierarchical, ELLA])
def test_only_forgetting_makes_a_new_store(learner, tmp_path):
    model_of(ROWS.drop(columns="id"), learner()).save(tmp_path, store=True)
    reader, first = load(tmp_path), storage.stores(tmp_path / "model.pt")
    load(tmp_path).learn(NIGHT.drop(columns="id")).save(tmp_path)
    assert storage.stores(tmp_path / "model.pt") == first
    load(tmp_path).forget("Secret").save(tmp_path)
    assert not any(b"ecret" in file.read_bytes() for file in tmp_path.iterdir())
    assert "Secret" in reader.learner


@pytest.mark.usefixtures("usual_umask")
@pytest.mark.parametrize("mode", [0o600, 0o660])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_save_keeps_the_permissions_at_every_moment(mode, is_stored, tmp_path, monkeypatch):
    model_of(ROWS, key="id").save(folder := tmp_path / "m", store=is_stored)
    assert modes(folder) == {0o644}
    for file in folder.iterdir():
        file.chmod(mode)
    create, at_creation = Permissions.create, []

    def creating(permissions, path):
        at_creation.append(os.fstat(descriptor := create(permissions, path)).st_mode & 0o777)
        return descriptor

    monkeypatch.setattr(Permissions, "create", creating)
    load(folder).learn(NIGHT).save(folder, store=True)
    assert modes(folder) == {mode}
    load(folder).forget("Secret").save(folder)
    assert modes(folder) == {mode}
    assert set(at_creation) == {0o600}
    load(folder).save(tmp_path / "copy")
    assert modes(tmp_path / "copy") == {mode & ~0o022}


@pytest.mark.usefixtures("usual_umask")
def test_a_store_that_is_more_private_than_its_model_stays_so(tmp_path):
    model_of(ROWS, key="id").save(tmp_path, store=True)
    storage.stores(file := tmp_path / "model.pt")[0].chmod(0o600)
    load(tmp_path).forget("Secret").save(tmp_path)
    assert [path.stat().st_mode & 0o777 for path in (file, *storage.stores(file))] == [0o644, 0o600]


def test_a_replaced_file_keeps_its_group_or_else_gives_the_new_one_nothing(tmp_path, monkeypatch):
    groups = [54321] if os.geteuid() == 0 else list(set(os.getgroups()) - {os.getegid()})
    if not groups:
        pytest.skip("The user is in only one group.")
    write_text(file := tmp_path / "report.html", "old")
    os.chown(file, -1, groups[0])
    file.chmod(0o640)
    write_text(file, "new")
    assert (file.stat().st_gid, modes(tmp_path)) == (groups[0], {0o640})
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    write_text(file, "newer")
    assert modes(tmp_path) == {0o600}


def stream_until_killed(folder):
    """Stream a table, and be killed while both its rows and the tasks' state are on disk."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "scratch")
    storage.SPILLED_BYTES, local.PIECE_CELLS, spill = 1, 1000, storage.spill

    def fatal(task_maps):
        spill(task_maps)
        os.kill(os.getpid(), signal.SIGKILL)

    storage.spill = fatal
    pipeline = model_of(chain(3, 9, first=99)).pipeline
    files = engines.files_for(pipeline, folder / "rows.csv", labelled=True)
    engines.learn(pipeline, files, False, (), None)


@pytest.mark.slow
def test_a_killed_stream_leaves_no_temporary_file(tmp_path):
    (tmp_path / "scratch").mkdir()
    chain().to_csv(tmp_path / "rows.csv", index=False)
    (job := SERVER.Process(target=stream_until_killed, args=(tmp_path,))).start()
    job.join(PATIENCE)
    assert job.exitcode == -signal.SIGKILL
    assert not list((tmp_path / "scratch").iterdir())


def test_a_released_store_is_replaced_by_the_next_save(tmp_path):
    for file in (Path(__file__).parents[1] / "saved" / "2").glob("stored[.-]*"):
        shutil.copy(file, tmp_path)
    (old,) = storage.stores(file := tmp_path / "stored.pt")
    reader = load(file)
    load(file).save(file)
    assert not old.exists()
    assert load(file).learner.names == reader.learner.names
