import json
from pathlib import Path

import numpy as np
import pytest

from torch_lifelong import load
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError
from torch_lifelong.heads import OnlineRidge
from torch_lifelong.learners import ELLA, EWALL, Hierarchical, Isolated, Pooled, Portfolio
from torch_lifelong.metrics import portfolio_regret
from torch_lifelong.metrics.scores import score
from torch_lifelong.representations import Dictionary
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught


def error(learner, tasks):
    taught(learner, [task[:15] for task in tasks])
    return np.mean([score(learner.predict(t.name, t.x[15:]), (), t[15:]) for t in tasks])


@pytest.mark.parametrize("trouble", ["unrelated", "changing", "corrupted"])
def test_it_is_safe_from_a_member_that_hurts(trouble):
    tasks = synthetic.irregular(trouble=trouble, n_tasks=60).tasks()
    learner, alone = Portfolio([Pooled(), ELLA()]), error(Isolated(), tasks)
    assert error(learner, tasks) < 1.02 * alone < error(Pooled(), tasks)
    found = portfolio_regret(learner)
    assert (found.regrets <= found.bounds).all()


def test_the_weights_follow_a_stream_that_changes():
    alike = related_tasks("regression", 1, 400)[0]
    learner = Portfolio({"pooled": Pooled()})
    taught(learner, [alike[10 * t : 10 * t + 10].replace(name=f"early {t}") for t in range(40)])
    assert learner.weights()["pooled"] > 0.9
    taught(learner, synthetic.irregular(trouble="unrelated", n_features=8, n_tasks=8).tasks())
    assert learner.weights()["isolated"] > 0.9


def test_each_member_learns_all_rows_as_it_would_alone():
    tasks = related_tasks("binary")
    member = taught(Portfolio({"one": Hierarchical()}), tasks).members["one"]
    expect_same(saved(member), saved(taught(Hierarchical(), tasks)), "the member differs")


def test_a_member_that_fails_leaves_all_as_they_were():
    class Failing(Isolated):
        def absorb(self, task, statistics):
            if task.name == "task 5":
                raise MemoryError
            super().absorb(task, statistics)

    *tasks, last = related_tasks("regression")
    learner = taught(Portfolio([ELLA(), EWALL(Dictionary(2), OnlineRidge()), Failing()]), tasks)
    before = saved(learner)
    with pytest.raises(MemoryError):
        learner.learn(last)
    expect_same(before, saved(learner), "the failure left a trace")


def test_members_must_be_fresh():
    with pytest.raises(InputError, match="learned nothing"):
        Portfolio([taught(ELLA(), related_tasks("regression", 1))])


@pytest.mark.slow
def test_members_are_chosen_on_the_command_line(command):
    command(
        "train",
        "learner=portfolio data.n_tasks=8 out=run learner.members.ella=null",
        "+learner@learner.members.batch=go_mtl setting=batch_within_online",
    )
    summary = json.loads(Path("run/summary.json").read_text())["portfolio"]
    assert summary["regret"] <= summary["bound"]
    assert set(summary["weights"]) == set(load("run").learner.members)
    assert {"isolated", "batch"} <= set(summary["weights"])
    assert "ella" not in summary["weights"]
