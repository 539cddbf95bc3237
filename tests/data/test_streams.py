"""The field's data sets, on stand-ins in their official formats, and their cuts and scenarios."""

import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import load
from torch_lifelong.data import streams
from torch_lifelong.data.episodes import class_splits
from torch_lifelong.errors import InputError

RANDOM = np.random.default_rng(0)


def published(file, path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(contents)
    return file._replace(sha256=f"md5:{hashlib.md5(contents).hexdigest()}")


@pytest.fixture
def digits(tmp_path):
    """Six classes, each bright in a row of its own."""
    y = np.arange(120) % 6
    x = RANDOM.integers(30, size=(120, 28, 28), dtype=np.uint8)
    x[range(120), 4 * y] = 255
    np.savez(tmp_path / "mnist.npz", x_train=x[:90], y_train=y[:90], x_test=x[90:], y_test=y[90:])
    return x, y


def test_idx_files_give_the_arrays_that_they_hold(digits, tmp_path, monkeypatch):
    (x, y), files = digits, []
    for file, array in zip(streams.FASHION_MNIST, (x[:90], y[:90], x[90:], y[90:]), strict=True):
        contents = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        packed = gzip.compress(contents + array.astype(np.uint8).tobytes())
        files.append(published(file, tmp_path / "fashion_mnist" / file.path, packed))
    monkeypatch.setattr(streams, "FASHION_MNIST", files)
    table = streams.fashion_mnist(tmp_path)
    assert (np.stack(table.x) == x).all()
    assert (table.y.tolist(), (table.split == "test").sum()) == (y.tolist(), 30)


def test_cifar_is_read_from_its_binary_archive(tmp_path, monkeypatch):
    rows, packed = RANDOM.integers(100, size=(5, 3074), dtype=np.uint8), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, part in {"train": rows[:3], "test": rows[3:]}.items():
            (member := tarfile.TarInfo(f"cifar-100-binary/{name}.bin")).size = part.nbytes
            archive.addfile(member, io.BytesIO(part.tobytes()))
    file = published(streams.CIFAR100, tmp_path / streams.CIFAR100.path, packed.getvalue())
    monkeypatch.setattr(streams, "CIFAR100", file)
    table = streams.cifar100(tmp_path)
    assert (table.y.tolist(), table.split.tolist()) == (
        rows[:, 1].tolist(),
        ["train"] * 3 + ["test"] * 2,
    )
    assert table.x[4][1, 0, 2] == rows[4, 2 + 1024 + 2]


def test_clinc_keeps_its_official_training_and_test_rows(tmp_path, monkeypatch):
    splits = {name: [[f"a {name} text", "NA"]] for name in ("oos_val", "val", "train", "test")}
    path = tmp_path / "clinc150" / "data_full.json"
    monkeypatch.setattr(
        streams, "CLINC150", published(streams.CLINC150, path, json.dumps(splits).encode())
    )
    assert streams.clinc150(tmp_path).values.tolist() == [
        [f"a {s} text", "NA", s] for s in ("train", "test")
    ]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mnist", (60_000, 10_000, 10)),
        ("banking77", (10_003, 3_080, 77)),
        ("clinc150", (15_000, 4_500, 150)),
    ],
)
def test_the_real_sets_have_their_official_sizes(real_data, name, sizes):
    table = getattr(streams, name)(real_data)
    assert (*table.split.value_counts(), table.y.nunique()) == sizes


def test_each_task_permutes_all_its_images_alike(digits, tmp_path):
    first, second = (
        np.stack(rows.x).reshape(120, -1)
        for _, rows in streams.permuted_mnist(2, root=tmp_path).groupby("task")
    )
    assert sorted(map(bytes, first.T)) == sorted(map(bytes, second.T))
    assert (first != second).any()


def test_classes_are_dealt_in_the_order_asked_for():
    table = pd.DataFrame({"x": range(11), "y": range(11, 0, -1)})

    def dealt(**options):
        return class_splits(table, 3, **options).groupby("task").y.agg(sorted).tolist()

    assert dealt(order="sorted", first=6) == [[1, 2, 3, 4, 5, 6], [7, 8, 9], [10, 11]]
    assert dealt(order=[*range(2, 12), 1])[-1] == [1, 11]
    assert dealt(shared_labels=True) == [[0, 1, 2]] * 3 + [[0, 1]]
    with pytest.raises(InputError, match="class_order must be sorted, or a list with each of"):
        dealt(order=[1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner", ["deep extractor=mlp", "class_incremental", "continual learner.min_steps=9"]
)
def test_a_scenario_fixes_what_a_prediction_knows_and_is_named(digits, command, capsys, learner):
    for scenario, n_labels in {"task": 6, "domain": 2, "class": 6}.items():
        command(
            "train",
            f"data=split_mnist data.root=. learner={learner} scenario={scenario} out={scenario}",
        )
        assert f"accuracy ({scenario} scenario)" in capsys.readouterr().out
        model, summary = load(scenario), json.loads(Path(scenario, "summary.json").read_text())
        assert (model.learner.needs_names, len(model.learner.classes(None))) == (
            scenario == "task",
            n_labels,
        )
        assert (summary["n_rows"], summary["n_rows_held_out"]) == (90, 30)
        assert summary["continual"]["average_accuracy"] == pytest.approx(summary["score"])


def test_strategies_are_compared_by_seeds(digits, command, capsys):
    settings = "extractor=perceptron extractor.widths=[16] learner.lr=0.01 learner.min_steps=20"
    command(
        "compare",
        "data=split_mnist data.root=. strategies=[none,replay+si] seeds=2 out=c",
        settings,
    )
    header = next(line for line in capsys.readouterr().out.splitlines() if "seed 0" in line)
    assert all(each in header for each in ("(class scenario)", "seed 1", "seconds", "kB"))
    scores = pd.read_csv("c/scores.csv").groupby("entry").score.mean()
    assert scores["replay+si"] > scores["none"] + 0.2


def test_the_preset_learns_new_classes_and_keeps_no_rows(digits, command):
    command(
        "train", "data=split_mnist data.root=. experiment=new_classes learner.expansion=20 out=a"
    )
    summary = json.loads(Path("a/summary.json").read_text())
    assert (summary["score"], summary["keeps_rows"], summary["scenario"]) == (1, False, "class")


def test_tasks_cut_from_new_classes_come_after_the_old_ones(command):
    for name, first in {"a": 0, "b": 4}.items():
        labels = [f"c{first + row % 4}" for row in range(40)]
        pd.DataFrame({"x": RANDOM.normal(size=40), "y": labels}).to_csv(f"{name}.csv", index=False)
    command("train", "data.path=a.csv data.target=y data.ways=2 learner=class_incremental out=a")
    command("train", "model=a data.path=a.csv data.ways=2 data.repeats=true out=same")
    command("train", "model=same data.path=b.csv data.ways=2 out=b")
    learner = load("b").learner
    assert [len(learner.classes(f"split {n}")) for n in range(1, 5)] == [2] * len(learner.names)
