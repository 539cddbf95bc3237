"""The store by itself: its layers, its checksums, and readers in threads and forked processes."""

import gc
import os
import random
import shutil
import sqlite3
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import PureWindowsPath

import pytest

from torch_lifelong.core.state.task_map import Codec, TaskMap
from torch_lifelong.errors import InputError
from torch_lifelong.utils import store
from torch_lifelong.utils.store import Changes, Snapshot


def save(path, values, size=None):
    changes = Changes(False, (), values.items(), size or len(values))
    store.write(path, {"t": changes}, os.urandom(4).hex())
    Snapshot(path).fold_log()


def numbered(n, version=b"a"):
    return {f"shop{i}": version + b"%d" % i for i in range(n)}


@pytest.mark.parametrize("seed", range(3))
def test_every_snapshot_of_a_long_history_keeps_what_it_had(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TEMPORARY_RATIO", 1)
    draw, task_map, plain, history = random.Random(seed), TaskMap(Codec()), {}, []
    path = tmp_path / "first"
    for turn in range(60):
        for name in map(str, draw.sample(range(1200), draw.choice([1, 5, 600]))):
            task_map[name] = plain[name] = draw.randbytes(draw.randrange(1, 30))
        if draw.random() < 0.1:
            del task_map[name := draw.choice(list(plain))], plain[name]
        start = task_map.snapshot or Snapshot(None)
        changes = {"t": task_map.changes(start, "t")}
        if draw.random() < 0.4:
            snapshot = start.with_changes(changes)
        else:
            path = tmp_path / f"copy{turn}" if draw.random() < 0.1 else path
            store.write(path, changes, str(turn), start)
            (snapshot := Snapshot(path)).fold_log()
        task_map.attach(snapshot, "t")
        history.append((snapshot, dict(plain)))
    for snapshot, expected in history[::3]:
        assert list(snapshot.items("t")) == list(expected.items())
        assert snapshot.names("t", 3, 700) == list(expected)[3:700]
        assert snapshot.get("t", list(map(str, range(1300)))) == expected


def test_the_log_stays_short_and_the_lowest_layer_is_never_rewritten(tmp_path):
    save(path := tmp_path / "s", numbered(1000))
    before = path.read_bytes()
    for night in range(100):
        save(path, {f"shop{night}": bytes(5000)}, 1000)
    assert path.read_bytes() == before
    assert len(list(tmp_path.iterdir())) <= 12
    assert Snapshot(path).needs_rewriting({})


def test_names_with_one_hash_are_told_apart(tmp_path):
    assert zlib.crc32(b"plumless") == zlib.crc32(b"buckeroo")
    save(path := tmp_path / "s", {"plumless": b"1"})
    assert Snapshot(path).get("t", ["buckeroo"]) == {}
    save(path, {"buckeroo": b"2"}, 2)
    assert Snapshot(path).get("t", ["plumless", "buckeroo"]) == {"plumless": b"1", "buckeroo": b"2"}


@pytest.mark.slow
def test_a_flipped_bit_gives_an_error_or_the_right_answer(tmp_path):
    expected = {name: value * 40 for name, value in numbered(40).items()}
    save(path := tmp_path / "s", expected)
    save(path, changed := {"shop7": b"new", "other": b"newer"}, 41)
    expected |= changed
    questions = [
        (lambda snapshot: snapshot.get("t", [*expected, "unknown"]), expected),
        (lambda snapshot: snapshot.names("t"), list(expected)),
        (lambda snapshot: list(snapshot.items("t")), list(expected.items())),
    ]
    draw, n_errors = random.Random(0), 0
    for file in list(tmp_path.iterdir()):
        whole = file.read_bytes()
        used = [place for place, byte in enumerate(whole) if byte or place % 4096 < 120]
        for place in draw.sample(used, 400):
            damaged = bytearray(whole)
            damaged[place] ^= 1 << draw.randrange(8)
            file.write_bytes(damaged)
            for ask, answer in questions:
                try:
                    assert ask(Snapshot(path)) == answer
                except InputError:
                    n_errors += 1
        file.write_bytes(whole)
    assert n_errors > 500


def test_a_value_may_be_longer_than_sqlite_takes(tmp_path, monkeypatch):
    connect = store._connect

    def limited(address):
        (connection := connect(address)).setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        return connection

    monkeypatch.setattr(store, "_connect", limited)
    values = numbered(300) | {"large": random.Random(0).randbytes(12_345)}
    save(path := tmp_path / "s", values)
    assert dict(Snapshot(path).items("t")) == values


def test_threads_share_a_snapshot(tmp_path):
    save(path := tmp_path / "s", values := numbered(4000))
    (task_map := TaskMap(Codec())).attach(Snapshot(path), "t")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(task_map.get, values)) == list(values.values())


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_reader_keeps_its_snapshot_after_a_copy_and_a_fork(tmp_path):
    (tmp_path / "m").mkdir()
    save(path := tmp_path / "m" / "s", values := numbered(2000))
    reader = Snapshot(path)
    shutil.copytree(path.parent, tmp_path / "backup")
    wait, go = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            os._exit(dict(reader.items("t")) != values)
        finally:
            os._exit(2)
    for version in (b"b", b"c", b"d", b"e", b"f"):
        save(path, numbered(2000, version))
    seen = dict(reader.items("t"))
    reader = None
    gc.collect()
    os.write(go, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert seen == values


def test_a_store_of_format_2_is_read_with_its_log_and_its_gaps(tmp_path):
    with closing(sqlite3.connect(tmp_path / "s", isolation_level=None)) as old:
        old.execute("PRAGMA journal_mode = WAL")
        old.execute("PRAGMA synchronous = OFF")
        old.execute("CREATE TABLE tables (name, size, generation)")
        old.execute('CREATE TABLE "t" (name UNIQUE, checksum, value)')
        rows = [(name.encode(), zlib.crc32(value), value) for name, value in numbered(900).items()]
        old.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)
        old.execute("DELETE FROM t WHERE rowid = 4")
        old.execute("INSERT INTO tables VALUES ('t', 899, 'g')")
        (tmp_path / "copy").mkdir()
        for name in ("s", "s-wal"):
            shutil.copy(tmp_path / name, tmp_path / "copy")
    expected = {name: value for name, value in numbered(900).items() if name != "shop3"}
    start = Snapshot(tmp_path / "copy" / "s")
    assert start.names("t", 2, 4) == ["shop2", "shop4"]
    store.write(tmp_path / "new", {"t": Changes(False, (), [("shop5", b"!")], 899)}, "h", start)
    assert list(Snapshot(tmp_path / "new").items("t")) == list((expected | {"shop5": b"!"}).items())


def test_a_view_in_place_of_a_table_is_not_run(tmp_path):
    with closing(sqlite3.connect(tmp_path / "s")) as connection:
        connection.execute("CREATE VIEW tables AS SELECT zeroblob(1000) name, 1 size, 1 generation")
    with pytest.raises(InputError, match="not those of a store"):
        Snapshot(tmp_path / "s")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_of_a_windows_share_is_part_of_the_path():
    address = store._address(PureWindowsPath(r"\\server\models\s"), "immutable=1")
    assert address == "file:////server/models/s?immutable=1"
