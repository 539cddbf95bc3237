"""The learners that serve embeddings."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from torch_lifelong import Task
from torch_lifelong.core.likelihoods import Gaussian
from torch_lifelong.heads import OnlineRidge
from torch_lifelong.learners import ELLA, EWALL, ClassIncremental, Hierarchical, Isolated
from torch_lifelong.metrics.scores import present_score
from torch_lifelong.representations import Backbones
from torch_lifelong.testing import check_learner
from torch_lifelong.testing.fixtures import taught


def embeddings(n_tasks, n_rows, width=384):
    """Three classes for each task, whose centres lie in one small subspace."""
    random, y = np.random.default_rng(0), np.arange(n_rows) % 3
    subspace = np.linalg.qr(random.normal(size=(width, 4))).Q.T
    return [
        Task(
            str(t),
            (2 * random.normal(size=(3, 4)) @ subspace)[y] + random.normal(size=(n_rows, width)),
            y + 3 * t,
            "multiclass",
        )
        for t in range(n_tasks)
    ]


@pytest.mark.slow
def test_the_wide_hierarchical_learner_keeps_the_rules():
    check_learner(Hierarchical(full_width=2))


def test_a_wide_posterior_is_the_dense_one():
    random = np.random.default_rng(0)
    tasks = [Task(str(t), random.normal(size=(9, 70)), random.normal(size=9)) for t in range(6)]
    posterior = taught(Hierarchical(full_width=10), tasks).wide.posterior("2", Gaussian(), ())
    prior, task = posterior.prior, tasks[2]
    covariance = prior.bands.times(prior.covariance, torch.eye(70).double())
    x = prior.moments.design(task.x)[:, 1:]
    x, y = x - x.mean(0), (task.y - task.y.mean())[:, None]
    precision = covariance.inverse()
    slopes = torch.linalg.solve(x.T @ x + precision, x.T @ y + precision @ prior.means)
    assert torch.allclose(posterior(task.x), (x @ slopes)[:, 0] + task.y.mean())


@pytest.mark.parametrize("make", [Hierarchical, ELLA])
def test_a_wide_task_takes_no_more_room_than_its_rows(make):
    tasks = embeddings(6, 30)
    learner = taught(make(), tasks)
    state = getattr(learner, "wide", learner).summaries.state_dict()
    assert sum(value.nbytes for value in state.values()) <= sum(t.x.nbytes for t in tasks) * 0.55


def test_sharing_pays_on_wide_multiclass_tasks():
    tasks = embeddings(40, 60)
    shared, alone = (
        np.mean([present_score(learner, task[15:]) for task in tasks])
        for learner in [
            taught(each, [t[:15] for t in tasks]) for each in (Hierarchical(), Isolated())
        ]
    )
    assert shared > alone + 0.05


@given(st.permutations(range(6)), st.sampled_from([0, 20]))
def test_classes_in_any_order_give_the_classifier_of_all_at_once(order, expansion):
    random, y = np.random.default_rng(0), np.arange(60) % 6
    x = 5 + random.normal(size=(6, 8))[y] + random.normal(size=(60, 8))
    joint = taught(ClassIncremental(expansion), [Task("all", x, y, "multiclass")])
    parts = [np.isin(y, order[a:b]) for a, b in ((0, 1), (1, 4), (4, 6))]
    tasks = [Task(str(t), x[rows], y[rows], "multiclass") for t, rows in enumerate(parts)]
    stream = taught(ClassIncremental(expansion), tasks)
    found = stream.predict(None, x)[:, np.argsort(stream.classes(None))]
    assert torch.allclose(found, joint.predict(None, x), atol=1e-9)


def test_the_streaming_classifier_is_a_ridge_regression():
    random, y = np.random.default_rng(0), np.arange(200) % 4
    x = random.normal(size=(4, 8))[y] + 2 * random.normal(size=(200, 8))
    learner = taught(ClassIncremental(penalty=3.0), [Task("a", x, y, "multiclass")])
    expected = Ridge(3 * x.var(0).sum()).fit(x, np.eye(4)[y]).predict(x)
    logits = learner.predict(None, x).log().numpy()
    ratios = (logits - logits[:, :1])[:, 1:] / (expected - expected[:, :1])[:, 1:]
    assert np.allclose(ratios, ratios[0, 0])


def test_backbones_predict_each_row_as_online_ridge_does():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(12, 30)), random.normal(size=12)
    z = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    expected = OnlineRidge(0.5).run(np.column_stack([z, np.ones(12)]), y).predictions
    learner = EWALL(Backbones({"only": 30}, combine=False), OnlineRidge(0.5))
    assert torch.allclose(learner.learn(Task("a", x, y)).online_predictions, expected)


@pytest.mark.slow
def test_ewa_ll_over_backbones_keeps_the_rules():
    class Chooser(EWALL):
        is_baseline = True  # with every column in some member, it has nothing to find

    check_learner(Chooser(Backbones({"a": 1, "b": 2})))


@pytest.mark.parametrize("make", [Hierarchical, ELLA])
def test_a_wide_task_that_returns_adds_its_rows(make):
    x = torch.randn(60, 210, generator=torch.Generator().manual_seed(0)).double()
    task, learner = Task("a", x, x[:, 0] > 0, "binary"), make()
    learner.learn(task[:30])
    learner.learn(task[30:])
    assert ((learner.predict("a", x) > 0.5) == (x[:, 0] > 0)).double().mean() > 0.9
