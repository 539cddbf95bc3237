import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from torch_lifelong import Model, load, runs
from torch_lifelong.curricula import Curriculum, InfoMax
from torch_lifelong.errors import InputError
from torch_lifelong.learners import ELLA, Auto, Hierarchical
from torch_lifelong.loop import CurriculumCallback

TABLE = "data.path=t.csv data.task=shop data.target=sold"
FILES = ("model.pt", "tasks.csv", "summary.json", "report.html")


@pytest.fixture(autouse=True)
def table(command, shops):
    shops.to_csv("t.csv", index=False)


def new(learner=None):
    return Model(learner or Hierarchical(), "shop", "sold")


def own_trainer(*callbacks, **arguments):
    return Trainer(accelerator="cpu", logger=False, callbacks=list(callbacks), **arguments)


def assert_same_files(names=FILES):
    for name in names:
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes(), name


class Crash(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if len(module.order) == 3:
            raise MemoryError


class Backwards(Curriculum):
    def choose(self, learner, pool):
        return max(pool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "splitting", "options"),
    [
        ("", {}, {}),
        ("data.order=rows data.validate=true", {"order": "rows", "validate": True}, {}),
        ("curriculum=infomax budget.tasks=4", {}, {"curriculum": InfoMax(), "max_tasks": 4}),
    ],
)
def test_python_leaves_what_the_command_does(keys, splitting, options, command, shops, capsys):
    command("train", TABLE, keys, "out=a")
    said, model = capsys.readouterr().out, new(Auto())
    data = runs.split(model, shops, **splitting) if splitting else shops
    result = runs.train(model, data, out="b", name="t.csv", **options)
    assert_same_files(FILES[1:])
    assert result.summary == json.loads(Path("a/summary.json").read_text())
    assert 0.5 < result.score < 3
    assert str(result) in said
    pd.testing.assert_frame_equal(model.predict(shops), load("a").predict(shops))
    pd.testing.assert_frame_equal(model.predict(shops), load("b").predict(shops))


@pytest.mark.slow
def test_a_trainer_of_ones_own_gives_the_same_run_and_can_end_it(shops):
    runs.train(new(), shops, out="a")
    runs.train(new(), shops, out="b", trainer=(used := own_trainer()))
    assert_same_files()
    short = runs.train(new(), shops, out="c", trainer=own_trainer(max_steps=2))
    assert short.summary["n_tasks"] == 2
    stop = EarlyStopping("arrival/learner", stopping_threshold=1e9)
    assert runs.train(new(), shops, out="e", trainer=own_trainer(stop)).summary["n_tasks"] == 1
    for trainer, cause in [
        (used, "a new Trainer"),
        (own_trainer(CurriculumCallback()), "adds its own"),
    ]:
        with pytest.raises(InputError, match=cause):
            runs.train(new(), shops, out="d", trainer=trainer)


def test_an_interrupted_run_resumes_or_is_refused(shops, capsys):
    runs.train(new(), shops, out="a")
    with pytest.raises(MemoryError):
        runs.train(half := new(), shops, out="b", trainer=own_trainer(Crash()), checkpoint_every=1)
    with pytest.raises(InputError, match="starting model differs"):
        runs.train(half, shops, out="b")
    with pytest.raises(InputError, match="learner differs"):
        runs.train(new(ELLA()), shops, out="b")
    with pytest.raises(InputError, match="curriculum differs"):
        runs.train(new(), shops, out="b", curriculum=Backwards())
    runs.train(new(), shops, out="b")
    assert "Resuming" in capsys.readouterr().out
    assert_same_files()


def test_a_finished_run_teaches_the_model_what_it_found(shops):
    first = runs.train(new(), shops, out="a", max_tasks=4)
    again = runs.train(model := new(), shops, out="a", max_tasks=4)
    model.save("b")
    assert again.summary == first.summary
    assert_same_files(["model.pt"])


def test_bandits_take_any_curriculum_that_reads_no_labels(shops):
    result = runs.train(new(), shops, out="a", bandit=1, curriculum=Backwards())
    played = pd.read_csv(result.folder / "bandits.csv", dtype=str, na_filter=False)
    assert played.task.tolist() == shops.shop.unique().tolist()[::-1]
    with pytest.raises(InputError, match="reads labels"):
        runs.train(new(), shops, out="b", bandit=1, curriculum=InfoMax())


def test_a_mistake_leaves_no_folder(shops):
    with pytest.raises(InputError, match="another model"):
        runs.train(new(), runs.split(new(), shops), out="a")
    with pytest.raises(InputError, match="a Curriculum"):
        runs.train(new(), shops, out="a", curriculum=InfoMax)
    with pytest.raises(TypeError, match="max_task"):
        runs.train(new(), shops, out="a", max_task=3)
    assert not Path("a").exists()


def test_a_run_gives_back_the_threads(shops, monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    runs.train(new(), shops, out="a")
    assert counts == [1, 7]


SCRIPT = """
import sys
import pandas as pd
from torch_lifelong import Model, runs
from torch_lifelong.learners import Pooled

table = pd.read_csv("t.csv", keep_default_na=False)
runs.compare({"pooled": Model(Pooled(), "shop", "sold")}, table, out="a", seeds=1)
assert not {"hydra", "omegaconf"} & set(sys.modules)
try:
    runs.train(Model(Pooled(), "shop", "sold"), table, out="a")
except ValueError:
    assert "lightning" not in sys.modules
    sys.modules.update(hydra=None, omegaconf=None)  # or Lightning would import them, if installed
    runs.train(Model(Pooled(), "shop", "sold"), table, out="b")
"""


@pytest.mark.slow
def test_runs_need_no_hydra_and_mistakes_no_lightning():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert Path("a/report.html").exists()
    assert Path("b/report.html").exists()


def test_a_run_predicts_its_held_out_rows_once_after_learning(shops, tmp_path, monkeypatch):
    model = Model(Hierarchical(), "shop", "sold")
    data = runs.split(model, shops)
    calls = []

    def watch(method):
        original = getattr(Hierarchical, method)

        def watched(learner, names, *arguments):
            if set(names) == set(shops.shop):  # The report's curves ask for a new task as well.
                calls.append(method)
            return original(learner, names, *arguments)

        monkeypatch.setattr(Hierarchical, method, watched)

    watch("batch_predictor")
    watch("batch_posterior")
    result = runs.train(model, data, out=tmp_path)
    assert calls == ["batch_posterior"]
    rows = pd.read_csv(tmp_path / "held_out.csv", dtype={"task": str}, na_filter=False)
    errors = ((rows.target - rows.prediction) ** 2).groupby(rows.task).mean() ** 0.5
    assert result.score == pytest.approx(errors.mean())
