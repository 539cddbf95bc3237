import numpy as np
import pytest
import torch

from torch_lifelong import Task
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError
from torch_lifelong.learners import GOMTL, IncrementalRidge, Isolated, PACBayes, SparseCoding
from torch_lifelong.metrics import transfer_risk
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught


def about_a_centre(n_tasks, n_rows, size=1.0, width=10):
    random = np.random.default_rng(0)
    centre = random.normal(size=width)
    x = random.normal(size=(n_tasks, n_rows, width)) / width**0.5
    y = np.einsum("tnd,td->tn", x, centre + 0.2 * random.normal(size=(n_tasks, width)))
    y = size * (y + 0.2 * random.normal(size=y.shape))
    return [Task(str(t), x[t], y[t]) for t in range(n_tasks)]


def error_on_new_tasks(learner, tasks):
    taught(learner, [task[:10] for task in tasks[:-30]])
    errors = [learner.solve(task[:10]).predict(task.x[10:]) - task.y[10:] for task in tasks[-30:]]
    return torch.cat(errors).square().mean().sqrt()


LOW_RANK = synthetic.dictionary(n_tasks=150, n_rows=30, n_features=15).tasks()


@pytest.mark.parametrize(
    ("learner", "tasks"),
    [
        (IncrementalRidge(), LOW_RANK),
        (PACBayes("subspace"), LOW_RANK),
        (GOMTL(), LOW_RANK),
        (PACBayes(), about_a_centre(60, 30)),
        (SparseCoding(), synthetic.sparse(n_tasks=230, n_rows=30).tasks()),
    ],
    ids=["incremental ridge", "subspace", "go-mtl", "centre", "sparse coding"],
)
def test_each_method_wins_on_the_stream_of_its_paper(learner, tasks):
    assert error_on_new_tasks(learner, tasks) < 0.85 * error_on_new_tasks(Isolated(), tasks)


@pytest.mark.parametrize("kind", [GOMTL, SparseCoding, PACBayes])
def test_a_batch_learner_fits_once_unless_asked(kind):
    once, each = kind(), kind(setting="batch_within_online")
    for task in related_tasks("regression"):
        once.learn(task)
        each.learn(task)
        assert each.is_fitted
        assert not once.components()
    once.consolidate()
    fitted = saved(once)
    once.consolidate()
    assert once.components()
    expect_same(fitted, saved(once), "it fitted again")


def test_a_setting_or_kind_that_is_not_served_is_refused(command, shops):
    with pytest.raises(InputError, match="online_within_online"):
        GOMTL(setting="online_within_online")
    shops.to_csv("shops.csv", index=False)
    table = "data.path=shops.csv data.task=shop data.target=region out=run"
    with pytest.raises(SystemExit, match="IncrementalRidge serves 'regression'"):
        command("train", table, "learner=incremental_ridge")
    with pytest.raises(SystemExit, match="Auto supports the setting"):
        command("train", table, "setting=batch_within_batch")


@pytest.mark.slow
def test_the_pac_bayes_bound_holds_and_says_something():
    tasks = about_a_centre(2100, 60, size=0.3, width=3)
    learner = taught(PACBayes(standardize=False), [task[:40] for task in tasks[:2000]])
    risk = transfer_risk(learner)
    errors = [learner.solve(task[:40]).predict(task.x[40:]) - task.y[40:] for task in tasks[2000:]]
    assert torch.cat(errors).square().mean() < risk.training_risk < risk.bound < 1


@pytest.mark.parametrize(
    ("learner", "kind", "cause"),
    [
        (PACBayes(), "regression", "fixed before the data"),
        (PACBayes("subspace", standardize=False), "regression", "point estimate"),
        (PACBayes(standardize=False), "binary", "labels"),
    ],
)
def test_no_bound_is_claimed_where_an_assumption_fails(learner, kind, cause):
    risk = transfer_risk(taught(learner, related_tasks(kind)))
    assert risk.bound is None
    assert cause in risk.failures[0]
