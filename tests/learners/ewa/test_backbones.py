"""EWA-LL over backbones: its members against their formulas, and what they gain."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from scipy.special import expit, softmax

from scripts.benchmarks.feature_streams import Classes
from torch_lifelong import Task
from torch_lifelong.errors import InputError
from torch_lifelong.learners import EWALL
from torch_lifelong.metrics import certify
from torch_lifelong.report.guarantees import guarantee
from torch_lifelong.representations import Backbones, metric
from torch_lifelong.testing.fixtures import taught

WIDTHS = {"a": 9, "b": 14}


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def within_scatter(z, y):
    return sum(np.cov(z[y == label].T, ddof=0) * np.sum(y == label) for label in set(y))


def online_ridge(z, targets):
    """Fit each row from those before it, with an intercept, a penalty of 1 and a prior of 1/2."""
    z = np.column_stack([z - z.mean(0), np.ones(len(z))])
    inverses = (np.linalg.inv(z[:n].T @ z[:n] + np.eye(z.shape[1])) for n in range(len(z)))
    return 0.5 + np.array(
        [z[n] @ a @ z[:n].T @ (targets[:n] - 0.5) for n, a in enumerate(inverses)]
    )


def classes(*, useless=(), nuisance=0.0):
    """Each backbone sees the class through its own noise, which may be strong along three axes."""
    random, parts = np.random.default_rng(0), []
    for index in range(3 if 2 in useless else 2):
        x = random.normal(size=(60, 1, 40)) * (index not in useless)
        x = x + 1.7 * random.normal(size=(60, 24, 40))
        x += nuisance * random.normal(size=(60, 24, 3)) @ random.normal(size=(3, 40))
        parts.append((3 + x) * 10**index)
    return Classes(*np.split(np.concatenate(parts, 2), 2, axis=1))


def weights_by_name(learner):
    names = [member.name for member in learner.representation.members()]
    return dict(zip(names, learner.weights().tolist(), strict=True))


@pytest.mark.parametrize("kind", ["multiclass", "binary"])
def test_members_predict_each_row_as_their_formulas_say(kind, monkeypatch):
    monkeypatch.setattr(metric, "CHUNK", 5)
    random, n_classes = np.random.default_rng(0), 2 if kind == "binary" else 3
    (first, second), y = 2 + random.normal(size=(2, 12, 23)), np.arange(12) % n_classes
    learner = taught(EWALL(Backbones(WIDTHS)), [Task("first", first, y, kind)])
    weights = learner.weights().numpy()
    predictions = learner.learn(Task("second", second, y, kind)).online_predictions

    scaled, plain, whitened = [], [], []
    for old, new in zip(np.split(first, [9], 1), np.split(second, [9], 1), strict=True):
        scatter = within_scatter(unit(old - old.mean(0)), y)
        shrunk = scatter + np.trace(scatter) / (12 - n_classes) * np.eye(len(scatter))
        scaled.append(new / np.sqrt(new.var(0).sum()))
        plain.append(unit(new - np.vstack([old, new]).mean(0)))
        whitened.append(unit(plain[-1] @ fractional_matrix_power(shrunk, -0.5)))
    shares = np.array([[1, 0], [0, 1], [0.5, 0.5], [0.75, 0.25], [0.25, 0.75]])
    mixtures = [np.hstack([a * whitened[0], b * whitened[1]]) for a, b in np.sqrt(2 * shares)]
    targets = y if kind == "binary" else np.eye(3)[y]
    logits = [10 * (online_ridge(z, targets) - 0.5) for z in (*scaled, np.hstack(plain), *mixtures)]
    chances = expit(logits) if kind == "binary" else softmax(logits, axis=2)

    losses = np.square(chances - targets).reshape(8, -1).mean(1)
    np.testing.assert_allclose(learner.committee.task_losses()[:, 1], losses, atol=1e-9)
    np.testing.assert_allclose(predictions, np.tensordot(weights, chances, 1), atol=1e-9)


def test_rows_that_return_add_their_scatter_within_the_classes():
    half, y = np.random.default_rng(0).normal(size=(2, 6, 9)), np.r_[[0, 1] * 6, [0, 1, 2] * 4]
    x = np.vstack([half[0], -half[0], half[1], -half[1]])  # so that the mean never moves
    tasks = [Task("a", x[part], y[part], "multiclass") for part in (slice(12), slice(12, 24))]
    learned = taught(EWALL(Backbones({"only": 9})), tasks).committee.metrics["only"]
    np.testing.assert_allclose(learned.axes.T @ learned.axes, within_scatter(unit(x), y), atol=1e-9)
    assert (learned.n_rows, learned.freedom) == (24, 21)


def test_the_metric_keeps_only_its_leading_directions(monkeypatch):
    monkeypatch.setattr(metric, "RANK", 3)
    random = np.random.default_rng(0)
    x = random.normal(size=(4, 30, 20)) * np.where(np.arange(20) < 3, 10, 1)
    tasks = [Task(str(t), rows, np.arange(30) % 2, "binary") for t, rows in enumerate(x)]
    axes = taught(EWALL(Backbones({"only": 20})), tasks).committee.metrics["only"].axes
    assert axes.shape == (3, 20)
    assert axes[:, :3].square().sum() > 0.99 * axes.square().sum()


def test_no_prediction_depends_on_its_own_label_or_a_later_one():
    *tasks, last = classes().fresh(0, ways=5).train[:4]
    learner = taught(EWALL(Backbones({"a": 40, "b": 40})), tasks)
    other = last.replace(y=torch.cat([last.y[:8], (last.y[8:] + 1) % 5]))
    same, changed = (learner.solve(task).online_predictions for task in (last, other))
    assert torch.allclose(same[:9], changed[:9])
    assert not torch.allclose(same[9], changed[9])


def test_the_concatenation_beats_a_mixture_of_backbones_that_complement_each_other():
    stream = classes().fresh(0)
    combined, alone = (EWALL(Backbones({"a": 40, "b": 40}, on)) for on in (True, False))
    assert stream.error_of(combined) < 0.6 * stream.error_of(alone)


def test_the_metric_beats_the_ridge_on_both_where_noise_has_directions():
    stream, learner = classes(nuisance=1.0).fresh(0), EWALL(Backbones({"a": 40, "b": 40}))
    assert stream.error_of(learner) < 0.65 * stream.ridge_error([40, 40])
    assert weights_by_name(learner)["concatenation of all, learned metric"] > 0.8


@pytest.mark.parametrize("useless", [1, 2])
def test_a_useless_backbone_is_left_out(useless):
    stream = classes(useless=[useless]).recurring(0, shots=3, n_tasks=25)
    learner = EWALL(Backbones(dict.fromkeys("abc"[: useless + 1], 40)))
    assert stream.error_of(learner) < 0.9 * stream.ridge_error([40] * (useless + 1))
    members = zip(learner.representation.members(), learner.weights(), strict=True)
    assert sum(weight * member.shares[useless] for member, weight in members) < 0.1


def test_the_report_names_the_members_and_certifies_the_brier_score():
    tasks, learner = classes().fresh(0, ways=5).train, EWALL(Backbones({"a": 40, "b": 40}))
    scores = [(learner.learn(t).online_predictions - t.targets()).square().mean() for t in tasks]
    certificate, section = certify(learner), guarantee(learner)
    assert certificate.online_loss == pytest.approx(np.mean(scores))
    assert certificate.regret <= certificate.bound < 1
    assert section.figures["weights"] == weights_by_name(learner)
    assert min(section.figures["losses"].values()) == pytest.approx(certificate.comparator_loss)
    assert "concatenation of all" in [row[0] for row in section.table]


def test_combine_must_be_a_flag():
    with pytest.raises(InputError, match="combine"):
        Backbones(WIDTHS, combine="no")
