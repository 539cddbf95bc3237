import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from torch_lifelong import Model, Task, load
from torch_lifelong.errors import InputError
from torch_lifelong.extractors import Concatenated
from torch_lifelong.heads import OnlineRidge
from torch_lifelong.learners import EXP3, Hierarchical, Isolated
from torch_lifelong.metrics import certify
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught

K, T = 3, 800


class Column(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.place, self.calls = place, 0

    def forward(self, x):
        self.calls += 1
        return x[:, self.place]


def played(losses, seed):
    """Each member shows the black box its own loss, and nothing else."""
    members = [Column(place) for place in range(K)]
    learner = EXP3(members, lambda task: task.x.item(), seed=seed)
    for turn, row in enumerate(losses):
        learner.learn(Task(str(turn), row[None], [0]))
    return learner, members


TURNS = np.arange(T)
ADVERSARIES = {
    "one good member": np.tile([1.0, 0.0, 1.0], (T, 1)),
    "an early leader that turns bad": np.where(TURNS[:, None] < T / 5, [0, 1, 1], [1, 1, 0.0]),
    "against following the leader": np.c_[TURNS % 2, 1 - TURNS % 2, np.full(T, 0.2)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADVERSARIES)
def test_the_regret_keeps_within_the_bound_with_one_member_for_each_task(name):
    losses, regrets = ADVERSARIES[name], []
    for seed in range(3):
        learner, members = played(losses, seed)
        assert sum(member.calls for member in members) == T
        certificate = certify(learner)
        regrets.append(certificate.online_loss - losses.mean(0).min())
    assert certificate.bound == pytest.approx(2 * math.sqrt(2 * K * math.log(K) / T))
    assert max(regrets) < certificate.bound < losses.mean() - losses.mean(0).min()


def test_the_weights_are_those_of_the_formula():
    losses = np.random.default_rng(0).random((40, K))
    learner, estimates = played(losses, 0)[0], np.zeros(K)
    for turn in range(41):
        rate = math.sqrt(math.log(K) / (2 * K * (turn + 1)))
        weights = np.exp(-rate * estimates)
        weights /= weights.sum()
        if turn < 40:
            member = learner.member_of(str(turn))
            estimates[member] += losses[turn, member] / (weights[member] + rate / 2)
    np.testing.assert_allclose(learner.weights(), weights)


@pytest.mark.parametrize("bad", [np.nan, 1.5, -0.1, "good", [0, 1]])
def test_a_loss_out_of_range_is_refused_and_changes_nothing(bad):
    learner = EXP3([nn.Identity()], lambda task: bad if task.name == "b" else 0.5)
    before = saved(taught(learner, [Task("a", [[1]], [0])]))
    with pytest.raises(InputError, match="loss"):
        learner.learn(Task("b", [[1]], [0]))
    expect_same(before, saved(learner), "a refusal changed the state")
    with pytest.raises(InputError, match="only a loss"):
        learner.predict("a", [[1]])


def test_the_black_box_may_train_a_network():
    def trained(task):
        weight = torch.ones(1, requires_grad=True)
        (weight * task.x).sum().backward()
        return weight.grad

    learner = taught(EXP3([nn.Identity()], trained, loss_bound=0.1), [Task("a", [[0.1]], [0])])
    assert certify(learner).online_loss == pytest.approx(0.1)


def test_no_bound_is_claimed_for_solutions_that_waited():
    learner = EXP3([nn.Identity(), nn.Tanh()])
    for solution in [learner.solve(task) for task in related_tasks("regression")]:
        learner.update(solution)
    assert certify(learner).bound is None


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [None, Hierarchical(), OnlineRidge()])
def test_it_finds_the_member_that_beats_each_task_alone(algorithm):
    random = np.random.default_rng(0)
    xs, new = random.normal(size=(150, 12, 20)), random.normal(size=(100, 20))
    tasks = [Task(str(t), x, random.uniform(1, 2) * x[:, 1]) for t, x in enumerate(xs)]
    learner = taught(EXP3([Column(0), Column(1)], algorithm), tasks)
    assert learner.weights()[1] > 0.6
    name = next(name for name in learner.names[::-1] if learner.member_of(name) == 1)
    fits = (each.predict(name, new) for each in (learner, taught(Isolated(), tasks)))
    ours, alone = (np.corrcoef(each, new[:, 1])[0, 1] for each in fits)
    assert ours > max(alone, 0.99)


def test_only_the_drawn_backbone_sees_a_tasks_images(tmp_path):
    images = torch.rand(60, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    arrays = {"x": images, "y": images.mean((1, 2, 3)), "task": torch.arange(60) % 6}
    bank, seen = Concatenated([nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1)]), []
    hooks = [
        member.register_forward_hook(lambda _, x, z, place=place: seen.append((place, len(z))))
        for place, member in enumerate(bank.networks)
    ]
    model = Model(EXP3(bank)).learn(arrays)
    assert seen == [(model.learner.member_of(name), 10) for name in model.learner.names]
    for hook in hooks:
        hook.remove()
    model.save(tmp_path)
    assert load(tmp_path).predict(arrays).equals(model.predict(arrays))


def test_the_command_reports_the_bound_and_each_backbones_weight(command, tmp_path):
    mlp = "{_target_:torch_lifelong.extractors.MLP,width:%d}"
    members = f"extractor.members={{narrow:{mlp % 2},wide:{mlp % 8}}}"
    command("train", "data.n_tasks=20 learner=exp3 extractor=bank", members, "out=a")
    found = json.loads((tmp_path / "a/summary.json").read_text())["certificate"]
    assert list(found["weights"]) == ["narrow", "wide"]
    assert found["bound"] == pytest.approx(2 * math.sqrt(4 * math.log(2) / 20))
    assert load(tmp_path / "a").extractor is None
