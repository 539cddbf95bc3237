"""Which rows a run is scored on: the latest, a separate test set, or a folder's own."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from torch_lifelong import Model, load, runs
from torch_lifelong.data.sources import read_folder
from torch_lifelong.data.split import Rule
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.extractors import RandomFilters
from torch_lifelong.learners import ClassIncremental, Isolated

TABLE = "data.path=t.csv data.target=sold learner=hierarchical"


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def held_out_times(times, **splitting):
    table = pd.DataFrame({"task": "a", "t": times, "y": np.sqrt(np.arange(len(times)))})
    return sorted(runs.split(Model(time="t"), table, **splitting).held_out.rows.t)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([9, 3, 8, 0, 1, 2, 4, 7, 6, 5], [8, 9]),
        ([f"{day:02}/01/2024" for day in range(20, 10, -1)], ["19/01/2024", "20/01/2024"]),
        ([2021, 2022, 2023] * 3, [2023] * 3),  # The last year is more than a fifth.
        ([*range(202347, 202353), *range(202401, 202405)], [202403, 202404]),
        ([f"FY{year}" for year in range(2020, 2010, -1)], ["FY2019", "FY2020"]),
        ([5] * 10, [5, 5]),
    ],
)
def test_a_time_holds_out_the_latest_rows(times, expected):
    assert held_out_times(times) == expected


@pytest.mark.parametrize(
    ("times", "after"),
    [
        ([*range(202347, 202353), *range(202401, 202405)], 202401),
        (pd.period_range("2023-01", periods=10, freq="M"), "2023-07"),
        (list(range(20240101, 20240111)), 20240107),
        (pd.date_range("2024-01-01", periods=10, tz="UTC"), "2024-01-07"),
        (list(range(93, 103)), 99),
    ],
)
def test_a_last_time_is_read_as_its_column_is(times, after):
    assert held_out_times(times, rule=Rule("t", after)) == list(times[7:])


@pytest.mark.parametrize(("values", "kind"), [([0, 1, 2], "regression"), ("abc", "multiclass")])
def test_a_third_value_among_the_latest_rows_decides_the_kind(values, kind):
    table = pd.DataFrame({"task": "a", "t": range(20), "y": [*values[:2]] * 9 + [values[2]] * 2})
    assert runs.split(Model(time="t"), table).train[0].kind == kind


def test_validation_rows_are_the_latest_of_the_others_unless_chance_is_asked_for():
    assert held_out_times(range(25), validate=True) == [16, 17, 18, 19]
    assert min(held_out_times(range(25), rule=Rule(random=True))) < 15


@pytest.mark.slow
def test_a_test_table_is_read_on_its_own_scored_and_never_learned(command, shops):
    train, test = shops[:90], shops[90:]
    train.to_csv("t.csv", index=False)
    test[::-1].iloc[:, ::-1].to_csv("test.csv", index=False, sep=";", decimal=",")
    command("train", TABLE, "data.task=shop data.test_path=test.csv baselines=false out=a")
    model = load("a")
    assert summary("a")["score"] == pytest.approx(model.score(test))
    assert [summary("a")[key] for key in ("n_rows", "n_rows_held_out")] == [90, 30]
    assert len(model.prepare(test)) == 30
    with pytest.warns(InputWarning, match="90 of 90 rows"):
        assert not len(model.prepare(train))
    for mistake, named in [
        ("data.test_fraction=0.3", "data.test_fraction does not go"),
        ("data.path=t*.csv", "also training rows"),
        ("+data.test_dataset.train=false", "needs data=dataset"),
    ]:
        with pytest.raises(SystemExit, match=named):
            command("train", TABLE, "data.task=shop data.test_path=test.csv out=b", mistake)


def test_test_rows_that_a_model_has_learned_are_not_scored(shops):
    model = Model(Isolated(), "shop", "sold").learn(shops[:60])
    with pytest.warns(InputWarning, match="60 of 80 rows"):
        data = runs.split(model, shops[80:], test=shops[:80])
    assert data.held_out.rows.index.tolist() == list(range(60, 80))


def points(train=True):
    """Four classes, of which the test set has fewer rows and another order."""
    y = torch.arange(40) % 4 if train else 3 - torch.arange(12) % 4
    noise = torch.randn(len(y), 4, generator=torch.Generator().manual_seed(len(y)))
    return TensorDataset(torch.eye(4)[y] + 0.05 * noise, y)


def test_a_test_dataset_is_cut_into_the_same_tasks(command):
    data = runs.split(Model(ClassIncremental()), points(), test=points(False), ways=2)
    assert [(t.name, t.classes) for t in data.test] == [(t.name, t.classes) for t in data.train]
    assert [len(task) for task in (*data.train, *data.test)] == [20, 20, 6, 6]
    source = "data=dataset data.dataset._target_=tests.runs.test_test_sets.points data.ways=2"
    command("train", source, "+data.test_dataset.train=false learner=class_incremental out=a")
    assert [summary("a")[key] for key in ("n_rows", "n_rows_held_out", "score")] == [40, 12, 1]


def make(root, *folders, count=2):
    random = np.random.default_rng(0)
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for number in range(count):
            image = Image.fromarray(random.integers(0, 255, (8, 8), np.uint8))
            image.save(root / folder / f"{number}.png")
    return root


@pytest.mark.parametrize(
    ("layout", "train", "test", "tasks"),
    [
        ("{part}/{label}", "train", "test", ["all"]),
        ("{label}/{part}", "Training Set", "Test Set", ["all"]),
        ("{part}/{part}/{label}", "seg_train", "seg_test", ["all"]),
        ("{part}/{task}/{label}", "train2017", "val2017", ["hull", "york"]),
        ("{task}/{part}/{label}", "trainImages", "valid", ["hull", "york"]),
    ],
)
def test_train_and_test_folders_are_a_split(layout, train, test, tasks, tmp_path):
    for part, count in ((train, 3), (test, 2)):
        folders = {
            layout.format(part=part, task=task, label=label)
            for task in ("hull", "york")
            for label in ("car", "train")
            if layout[1:6] != "label" or label == "car"
        }
        make(tmp_path, *folders, *[f"bus/{part}"] * (layout[1:6] == "label"), count=count)
    data = runs.split(Model(Isolated(), extractor=RandomFilters(2, 1)), read_folder(tmp_path))
    assert [(task.name, len(task)) for task in data.train] == [(name, 6) for name in tasks]
    assert [(task.name, len(task)) for task in data.test] == [(name, 4) for name in tasks]
    assert data.held_out.rows.x.str.contains(test).all()
    assert not len(data.learned_last)
    assert not read_folder(tmp_path).x.str.contains(test).any()
    assert len(read_folder(tmp_path, labelled=False)) == 10 * len(tasks)


@pytest.mark.parametrize(
    "tasks",
    [("test", "control"), ("train", "bus"), ("dev", "test"), ("train_station", "test_track")],
)
def test_other_names_are_tasks(tasks, tmp_path):
    make(tmp_path, *(f"{task}/{label}" for task in tasks for label in ("train", "test", "car")))
    assert set(read_folder(tmp_path).task) == set(tasks)


def test_a_validation_folder_is_scored_only_if_that_is_asked(tmp_path):
    make(tmp_path, *(f"{part}/{label}" for part in ("train", "val", "test") for label in "ab"))

    def scored(**splitting):
        model = Model(Isolated(), extractor=RandomFilters(2, 1))
        data = runs.split(model, read_folder(tmp_path), **splitting)
        assert (len(data.train[0]), len(data.learned_last)) == (4, 0)
        return {Path(name).parts[0] for name in data.held_out.rows.x}

    assert scored(validate=True) == {"val"}
    with pytest.warns(InputWarning, match="4 validation images are set aside"):
        assert scored() == {"test"}


def test_unlabelled_test_images_are_left_out_and_an_unclear_split_is_refused(tmp_path):
    with pytest.warns(InputWarning, match="cannot be scored"):
        assert len(read_folder(make(tmp_path, "train/a", "train/b", "test"))) == 4
    with pytest.raises(InputError, match=r"'extra'.*data\.test_path"):
        read_folder(make(tmp_path, "extra/a"))


def test_a_test_folder_may_lie_elsewhere(command, tmp_path):
    make(tmp_path / "old", "a", "b", count=3)
    make(tmp_path / "new", "a", "b", count=1)
    keys = "data.path=old data.test_path=new extractor=random_filters learner=isolated out=a"
    with pytest.raises(SystemExit, match=r"data\.task=null"):
        command("train", keys)
    command("train", keys, "data.task=null")
    assert [summary("a")[key] for key in ("n_rows", "n_rows_held_out")] == [6, 2]
    with pytest.raises(SystemExit, match="also a training image"):
        command("train", keys, "data.path=. data.task=null overwrite=true")


def test_a_test_sheet_is_not_joined_to_the_training_rows(command, shops):
    with pd.ExcelWriter("t.xlsx") as book:
        shops[:90].to_excel(book, sheet_name="may", index=False)
        shops[90:].to_excel(book, sheet_name="june", index=False)
    keys = "data.path=t.xlsx data.task=shop data.test_sheet=june baselines=false out=a"
    with pytest.raises(SystemExit, match=r"In data\.sheet, name only"):
        command("train", TABLE, keys)
    command("train", TABLE, keys, "data.sheet=may")
    assert [summary("a")[key] for key in ("n_rows", "n_rows_held_out")] == [90, 30]


@pytest.mark.parametrize("typed", ["null", "[]"])
def test_one_task_needs_no_column(typed, command, shops):
    shops.drop(columns="shop").to_csv("t.csv", index=False)
    with pytest.raises(SystemExit, match=r"data\.task is required.*data\.task=null"):
        command("train", TABLE, "out=a")
    command("train", TABLE, f"data.task={typed} out=a")
    assert load("a").learner.names == ["all"]
    assert "sharing" not in summary("a")
    assert list(summary("a")["baselines"]) == ["isolated"]


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "data.time=price"])
def test_learners_are_compared_on_one_task(keys, command, shops):
    shops.drop(columns="shop").to_csv("t.csv", index=False)
    command("compare", TABLE, keys, "data.task=null learners=[isolated,hierarchical] seeds=2 out=a")
    scores = pd.read_csv("a/scores.csv").groupby("entry").score.mean()
    assert summary("a")["learners"]["isolated"]["score"] == pytest.approx(scores["isolated"])
    assert scores.between(4, 7).all()
