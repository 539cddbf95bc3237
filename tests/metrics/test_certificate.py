import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_lifelong import Task
from torch_lifelong.data import synthetic
from torch_lifelong.heads import ExponentialWeights, OnlineGradient
from torch_lifelong.learners import EWALL
from torch_lifelong.metrics import bounds, certify
from torch_lifelong.representations import Bank, Dictionary, projections
from torch_lifelong.testing.fixtures import taught


class Column(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x):
        return x[:, self.index]


def play(size, n_tasks, adversary, **settings):
    """Play a game in which the adversary sees the weights and sets each member's loss."""
    head = ExponentialWeights([[1.0]], loss="absolute")
    learner = EWALL(Bank(map(Column, range(size))), head, loss_bound=1, **settings)
    weights = np.full(size, 1 / size)
    for turn in range(n_tasks):
        learner.learn(Task(str(turn), [adversary(turn, weights)], [0]))
        weights = learner.weights().numpy()
    return certify(learner), learner


def punish_the_leader(turn, weights):
    return np.eye(len(weights))[weights.argmax()] * (1 if turn else 0.5)


def reward_one(turn, weights):
    return np.arange(len(weights)) > 0


@pytest.mark.parametrize(
    ("adversary", "size", "rate", "tightness"),
    [(punish_the_leader, 2, 1.0, 0.85), (reward_one, 64, 0.1, 0.75)],
)
def test_each_term_of_the_fixed_rate_bound_is_nearly_reached(adversary, size, rate, tightness):
    certificate, _ = play(size, 100, adversary, rate=rate)
    assert tightness * certificate.bound < certificate.regret <= certificate.bound


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from(["adaptive", "theory", 0.3]))
def test_no_adversary_breaks_the_bound_at_any_time(seed, size, rate):
    random = np.random.default_rng(seed)
    spite, bias = random.random(), random.random(size)

    def adversary(turn, weights):
        spiteful = random.random() < spite
        return weights >= np.median(weights) if spiteful else random.random(size) < bias

    certificate, learner = play(size, 40, adversary, rate=rate, horizon=40)
    assert certificate.exact
    assert (np.array(certificate.regret_curve) <= certificate.bound_curve).all()
    if rate == "theory":
        assert certificate.bound == pytest.approx(
            bounds.finite_regret(size, loss_bound=1, n_tasks=40)
        )
    if rate == "adaptive":  # the proof's own, far tighter step
        assert 40 * certificate.regret <= 2 * learner.committee.weights.value.gap + 1e-9


def test_the_adaptive_rate_is_adahedge():
    losses = np.random.default_rng(0).random((30, 4))
    totals, gap, weights = np.zeros(4), 0.0, np.full(4, 0.25)
    for loss in losses:
        rate = math.log(4) / gap if gap else None
        gap += weights @ loss - (
            -np.log(weights @ np.exp(-rate * loss)) / rate if rate else loss.min()
        )
        totals += loss
        weights = np.exp(-math.log(4) / gap * (totals - totals.min()))
        weights /= weights.sum()
    assert np.allclose(play(4, 30, lambda turn, _: losses[turn])[1].weights(), weights)


TASKS = synthetic.dictionary(n_tasks=30, n_rows=20).tasks()


def test_a_clipped_bank_earns_a_certificate_at_its_default_rate():
    learner = EWALL(Bank(projections(5)), OnlineGradient(clip=2))
    errors = torch.stack([learner.learn(task).online_predictions - task.y for task in TASKS])
    certificate = certify(learner)
    assert certificate.online_loss == pytest.approx(errors.square().mean().item())
    assert certificate.regret < certificate.bound < 16
    assert not certificate.vacuous


@pytest.mark.parametrize(
    ("learner", "tasks", "named"),
    [
        (EWALL(Bank(projections(2)), OnlineGradient()), TASKS, ["loss range"]),
        (EWALL(Bank(projections(2)), OnlineGradient(clip=0.1)), TASKS, ["loss range"]),
        (EWALL(Bank(projections(2)), OnlineGradient(clip=2)), TASKS + TASKS[:1], ["one visit"]),
        (
            EWALL(Dictionary(), OnlineGradient(radius=1), loss_bound=20),
            TASKS,
            ["input norm", "the rate"],
        ),
    ],
)
def test_a_failed_assumption_is_named_and_nothing_is_claimed(learner, tasks, named):
    certificate = certify(taught(learner, tasks))
    assert certificate.bound is None
    assert all(map(str.startswith, certificate.failures, named))
    assert len(certificate.failures) == len(named)


def test_a_dictionarys_bound_is_the_exact_posteriors_and_here_vacuous():
    tasks = [task.replace(x=task.x / 3, y=task.y / 3) for task in TASKS]
    learner = EWALL(Dictionary(), OnlineGradient(radius=1), rate="theory", horizon=30, loss_bound=5)
    certificate = certify(taught(learner, tasks))
    assert certificate.of_exact_posterior
    assert certificate.vacuous
    assert not certificate.exact
    assert 0 < certificate.regret < certificate.bound


def test_averaging_under_a_loss_that_is_not_convex_is_reported_as_it_was():
    head = ExponentialWeights([[1.0]], loss=lambda scores, y: ((scores - y).abs() > 0.1).double())
    learner = EWALL(Bank([Column(0), Column(1)]), head, loss_bound=1, rate=0.1)
    certificate = certify(taught(learner, [Task(str(t), [[1, -1]], [(-1) ** t]) for t in range(9)]))
    assert (certificate.online_loss, certificate.bound) == (1, None)
    assert "convex" in certificate.failures[0]
