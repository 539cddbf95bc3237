"""A run scores its model, and then teaches it the held-out rows."""

import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from tests.support.processes import Run
from torch_lifelong import Model, load, runs
from torch_lifelong.data.split import Rule
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.extractors import MLP, Perceptron
from torch_lifelong.learners import Continual, Deep, Hierarchical, Isolated, Learner
from torch_lifelong.learners.continual import EWC, SI, DERpp, FirstTask, ICaRL, Joint, LwF, Replay

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


def new(learner=None, **columns):
    return Model(learner or Hierarchical(), "shop", "sold", **columns)


def run(model, table, out, options=(), **splitting):
    data = runs.split(model, table, **splitting)
    return runs.train(model, data, out=out, baselines=False, **dict(options))


def sizes(model):
    """Count each task's rows in a model whose learner is ``Isolated``."""
    return {name: len(model.learner.rows[name].y) for name in model.learner.names}


def test_the_saved_model_has_every_row_and_the_score_is_from_before(shops, tmp_path):
    result = run(model := new(Isolated(), scale=False), shops, tmp_path)
    held_out = pd.read_csv(tmp_path / "held_out.csv")
    before = new(Isolated(), scale=False).learn(shops.drop(held_out.row))
    assert result.score == pytest.approx(before.score(shops.loc[held_out.row]))
    assert np.allclose(held_out.prediction, before.predict(shops.loc[held_out.row]).prediction)
    expected = new(Isolated(), scale=False).learn(shops).predict(shops)
    for trained in (model, load(tmp_path)):
        pd.testing.assert_frame_equal(trained.predict(shops), expected)
    assert (result.summary["n_rows"], result.summary["n_rows_learned_last"]) == (96, 24)
    for said in (result.text, (tmp_path / "report.html").read_text()):
        assert "After it was scored, the model learned the 24 held-out rows" in said


@pytest.mark.parametrize("key", [(), "price"])
def test_the_rows_are_known_again(key, shops, tmp_path):
    shops = shops.drop_duplicates(["shop", "price"])
    run(new(key=key), shops, tmp_path)
    assert not len(load(tmp_path).prepare(shops))


@pytest.mark.slow
def test_the_rows_can_be_unlearned(shops, tmp_path):
    run(Model(task="shop", target="sold"), shops, tmp_path)
    held_out = shops.loc[pd.read_csv(tmp_path / "held_out.csv").row]
    model = load(tmp_path).unlearn(held_out)
    assert sum(len(model.learner.rows_of(name)) for name in model.learner.names) == 96


@pytest.mark.parametrize(
    ("splitting", "options", "n_learned"),
    [
        ({"test_fraction": 0.5}, {}, 120),
        ({"order": "rows", "batch": 60}, {}, 120),
        ({"rule": Rule(time="price")}, {}, 120),
        ({"rule": Rule(time="day", after=89)}, {}, 90),
        ({"rule": Rule(column="part")}, {}, 100),
        ({"rule": Rule(column="part"), "learn_held_out": True}, {}, 120),
        ({"learn_held_out": False}, {}, 96),
        ({"validate": True}, {}, 96),
        ({"validate": True, "rule": Rule(column="part")}, {}, 100),
        ({"evaluation_fraction": 0.5}, {}, 60),
        ({"max_rows": 10}, {}, 60),
        ({"max_rows": 18}, {}, 108),
        ({}, {"max_tasks": 2}, 40),
        ({}, {"max_rows": 50}, 48),
    ],
)
def test_which_rows_are_learned(splitting, options, n_learned, shops, tmp_path):
    table = shops.assign(day=range(120), part=["test"] * 20 + ["train"] * 100)
    result = run(new(Isolated()), table, tmp_path, options, **splitting)
    assert sum(sizes(load(tmp_path)).values()) == n_learned
    assert result.summary["n_rows"] + result.summary["n_rows_learned_last"] == n_learned
    assert len(load(tmp_path).prepare(table)) == 120 - n_learned


def test_a_task_with_only_held_out_rows_is_learned_last(shops, tmp_path):
    with pytest.warns(InputWarning, match="learned last"):
        result = run(
            new(Isolated()), shops.assign(owner=shops.shop), tmp_path, rule=Rule(group="owner")
        )
    assert (result.summary["n_tasks"], result.summary["n_tasks_in_model"]) == (5, 6)
    assert sizes(load(tmp_path)) == dict.fromkeys(shops.shop, 20)


def test_a_category_of_only_held_out_rows_joins_the_model(shops, tmp_path):
    late = shops.groupby("shop").cumcount() >= 16
    table = shops.assign(day=range(120), region=shops.region.mask(late, "west"))
    run(new(), table, tmp_path / "a", rule=Rule(time="day"))
    assert "region = west" in load(tmp_path / "a").encoding.names
    run(again := new(), table, tmp_path / "a", rule=Rule(time="day"))  # takes up the finished run
    again.save(tmp_path / "b")
    assert (tmp_path / "a/model.pt").read_bytes() == (tmp_path / "b/model.pt").read_bytes()


class OnlyOnce(Isolated):
    def absorb(self, task, statistics):
        if task.name == "york" and task.name in self:
            raise NotImplementedError("A task comes once.")
        super().absorb(task, statistics)


def test_a_learner_that_takes_no_more_rows_is_saved_as_it_was_scored(shops, tmp_path):
    result = run(model := new(OnlyOnce()), shops, tmp_path)
    assert "has not learned the 24 held-out rows, as only_once refused them" in result.text
    assert set(sizes(model).values()) == {16}
    assert len(model.prepare(shops)) == 24


def test_a_report_that_fails_leaves_the_model(shops, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(new(Isolated()), shops, tmp_path, {"study": lambda: 1 / 0})
    assert len(load(tmp_path).prepare(shops)) == 24


def test_a_run_that_stops_among_the_held_out_rows_learns_each_once(shops, tmp_path, monkeypatch):
    def update(learner, solution, update=Learner.update):
        if learner.n_updates == 9:
            raise KeyboardInterrupt
        update(learner, solution)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", update)
        with pytest.raises(KeyboardInterrupt):
            run(new(Isolated()), shops, tmp_path, {"checkpoint_every": 1, "batch_tasks": 1})
    run(new(Isolated()), shops, tmp_path, {"checkpoint_every": 1, "batch_tasks": 1})
    assert sizes(load(tmp_path)) == dict.fromkeys(shops.shop, 20)


def test_a_table_in_pieces_is_learned_whole(command, shops, small_pieces, monkeypatch):
    monkeypatch.setattr("torch_lifelong.model.large.source.HOLDOUT_ROWS", 40)
    shops.to_csv("t.csv", index=False)
    keys = "data.path=t.csv data.task=shop data.target=sold learner=isolated baselines=false"
    command("train", keys, "engine=arrow out=a")
    assert len(pd.read_csv("a/held_out.csv")) == 8
    assert sizes(load("a")) == dict.fromkeys(shops.shop, 20)
    assert not len(load("a").prepare(shops))


def continual(*strategies):
    return Continual(Perceptron([8]), [make() for make in strategies], min_steps=3, epochs=1)


NETWORKS = [
    partial(continual, Replay, EWC),
    *(
        pytest.param(partial(continual, make), marks=pytest.mark.slow)
        for make in (SI, LwF, DERpp, ICaRL, Joint, partial(FirstTask, 20))
    ),
    pytest.param(lambda: Deep(MLP(8), epochs=1), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("is_continued", [False, True])
def test_a_network_ends_as_if_no_row_had_been_held_out(network, is_continued, tmp_path):
    def arrays(first):
        y = first + torch.arange(40) // 10
        x = torch.randn(40, 2, 3, generator=torch.Generator().manual_seed(first)) + y[:, None, None]
        return {"x": x, "y": y, "task": y // 2}

    models = [Model(network(), kind="multiclass") for _ in range(2)]
    for model in models if is_continued else ():
        model.learn(arrays(4))
    trainer = Trainer(accelerator="cpu", logger=False, max_epochs=1, default_root_dir=tmp_path)
    options = {"trainer": trainer} if is_continued else {}
    run(models[0], arrays(0), tmp_path, options, test_fraction=0.3)
    saved, expected = load(tmp_path).learner.state_dict(), models[1].learn(arrays(0)).learner
    torch.testing.assert_close(saved, expected.state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "retraining.ckpt").exists()


def stop_while_retraining():
    def solve(self, task, solve=Learner.solve):
        if (
            self.n_updates == 2 and len(task) == 20
        ):  # All of a task's rows come only the second time.
            signal.raise_signal(signal.SIGTERM)
        return solve(self, task)

    Learner.solve = solve


@pytest.mark.slow
def test_ranks_resume_a_network_s_second_training(shops, tmp_path):
    shops.to_csv(tmp_path / "t.csv", index=False)
    job = "data.path=t.csv data.task=shop data.target=sold learner=deep baselines=false"
    job += " learner.epochs=1"
    stopped = Run(tmp_path, f"{job} out=b", 2, prepare=stop_while_retraining)
    assert stopped.wait() == [128 + signal.SIGTERM] * 2
    assert f"Resuming from {Path('b/retraining.ckpt')}" in Run(tmp_path, f"{job} out=b", 2).finish()
    model = load(tmp_path / "b")
    assert [len(kept.inputs) for kept in model.learner.exemplars.values()] == [20] * 6
    assert not len(model.prepare(shops))


def test_the_choice_is_part_of_a_run(shops, tmp_path):
    run(new(), shops, tmp_path)
    with pytest.raises(InputError, match="a different run"):
        run(new(), shops, tmp_path, learn_held_out=False)
