"""Tables as they really arrive, from the command line."""

import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import load
from torch_lifelong.learners import Learner

SHOPS = "data.path=shops.csv data.task=shop data.target=sold"


@pytest.fixture(autouse=True)
def table(shops, tmp_path):
    shops.to_csv(tmp_path / "shops.csv", index=False)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.slow
def test_the_same_file_is_not_learned_twice(command, tmp_path):
    command("train", SHOPS, "data.test_fraction=0 out=a")
    with pytest.raises(SystemExit, match=r"all these rows before.*data.repeats=true"):
        command("train", "model=a data.path=shops.csv out=b")
    command("train", "model=a data.path=shops.csv data.repeats=true out=b")
    assert summary(tmp_path / "b")["n_rows"] == 120


@pytest.mark.slow
def test_tasks_that_a_budget_left_out_are_learned_next_time(command, tmp_path):
    command("train", SHOPS, "budget.tasks=2 data.test_fraction=0 out=a")
    command("train", "model=a data.path=shops.csv out=b")
    assert summary(tmp_path / "b")["n_tasks"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sold", "region", "band"])
def test_replayed_rows_are_predicted_before_their_labels(target, command, shops, tmp_path):
    shops["band"] = np.array(["low", "mid", "top"])[np.digitize(shops.price, [3.5, 6.5])]
    changed = shops.assign(**{target: [*shops[target][:50], *shops[target][50:][::-1]]})
    job = f"{SHOPS} data.target={target} data.order=rows data.batch=5 data.test_fraction=0"
    for out, rows in (("a", shops), ("b", changed)):
        rows.to_csv(tmp_path / "shops.csv", index=False)
        command("train", job, f"out={out}")
    first, second = (
        pd.read_csv(tmp_path / out / "online.csv", dtype={"task": str}, keep_default_na=False)
        for out in "ab"
    )
    assert first.row.tolist() == list(range(2, 122))
    assert (
        first[["task", "target"]].to_numpy().tolist() == shops[["shop", target]].to_numpy().tolist()
    )
    assert first[:55].drop(columns="target").equals(second[:55].drop(columns="target"))
    assert not first.prediction.equals(second.prediction)
    online = summary(tmp_path / "a")["online"]
    assert (online["n_rows"], set(online["baselines"])) == (115, {"isolated", "pooled"})


@pytest.mark.slow
def test_a_replay_resumes_between_the_tasks_of_one_arrival(command, monkeypatch, tmp_path):
    job, update = f"{SHOPS} data.order=rows data.batch=10 checkpoint.every=1", Learner.update
    command("train", job, "out=a")

    def failing(self, solution):
        if self.n_updates == 13:
            raise OSError("gone")
        update(self, solution)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", failing)
        with pytest.raises(SystemExit, match="gone"):
            command("train", job, "out=b")
    command("train", job, "out=b")
    for name in ("online.csv", "summary.json", "model.pt"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize("key", ["curriculum=random", "data.shuffle=true", "budget.tasks=2"])
def test_what_needs_whole_tasks_is_refused_beside_a_replay(key, command):
    with pytest.raises(SystemExit, match=r"data.order=rows"):
        command("train", SHOPS, "data.order=rows", key)


def test_a_column_that_splits_is_no_feature(command, shops, tmp_path):
    shops.assign(part=["train", "test"] * 60).to_csv(tmp_path / "shops.csv", index=False)
    command("train", SHOPS, "data.split.column=part out=a")
    assert summary(tmp_path / "a")["n_rows_held_out"] == 60
    assert "part" not in load(tmp_path / "a").input_columns()


@pytest.mark.slow
def test_forgetting_leaves_a_new_model_and_the_old_one(command, tmp_path):
    command("train", SHOPS, "out=a")
    with pytest.raises(SystemExit, match="Quote"):
        command("forget", "model=a tasks=[1_0] out=b")
    with pytest.raises(SystemExit, match="already a model"):
        command("forget", "model=a tasks=york out=a")
    command("forget", "model=a tasks=[007,york] out=b")
    assert set(load(tmp_path / "b").learner.names) == {"7", "NA", "leeds", "Köln"}
    assert b"york" not in (tmp_path / "b" / "model.pt").read_bytes()
    assert len(load(tmp_path / "a").learner.names) == 6


@pytest.mark.slow
def test_prediction_never_overwrites_one_of_its_files(command):
    command("train", SHOPS, "out=a")
    with pytest.raises(SystemExit, match="new table"):
        command("predict", "model=a data.path=*.csv out=shops.csv")


@pytest.mark.slow
@pytest.mark.draws
def test_users_text_stays_text(command, shops, tmp_path, capsys):
    odd = ["<script>x</script>", "=1+1", "$\\frac$", "\x1b[31mred", "../up", "${oops}"]
    shops["shop"] = shops.shop.map(dict(zip(shops.shop.unique(), odd, strict=True)))
    shops = shops.assign(**{name: shops.index % (3 + i) for i, name in enumerate(odd)})
    shops.to_csv(tmp_path / "shops.csv", index=False)
    command("train", SHOPS, "matrix=true out=a")
    command("train", "model=a data.path=shops.csv data.repeats=true data.order=rows out=b")
    command("predict", "model=a data.path=shops.csv out=a/p.csv")
    command("suggest", "model=a data.path=shops.csv out=a/s.csv")
    assert "\x1b" not in "".join(capsys.readouterr())
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "shops.csv"}
    for file in tmp_path.glob("[ab]/*.csv"):
        cells = set(pd.read_csv(file, header=None, dtype=str).to_numpy().ravel())
        assert "'=1+1" in cells
        assert "=1+1" not in cells

    tags, page = [], HTMLParser()
    page.handle_starttag = lambda tag, _: tags.append(tag)
    page.feed(text := (tmp_path / "a" / "report.html").read_text())
    assert tags.count("script") == 1  # the table's own
    assert "&lt;script&gt;" in text


@pytest.mark.slow
def test_parkinsons_works_as_published(command, real_data, tmp_path):
    columns = "data.task='subject#' data.target=total_UPDRS data.ignore=[motor_UPDRS]"
    path = real_data / "parkinsons_updrs.data"
    command("train", f"data.path={path} {columns} data.split.time=test_time out=a")
    found = summary(tmp_path / "a")
    assert (found["n_tasks"], found["n_rows"] + found["n_rows_held_out"]) == (42, 5875)
    assert found["score"] < found["baselines"]["pooled"]["score"] / 2
