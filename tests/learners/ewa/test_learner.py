import numpy as np
import pytest
import torch
from torch import nn

from torch_lifelong import Model, Task, load
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError
from torch_lifelong.heads import ExponentialWeights, Head, OnlineGradient, OnlineNewton, OnlineRidge
from torch_lifelong.learners import EWALL
from torch_lifelong.representations import Bank, Dictionary, projections
from torch_lifelong.studies.dictionary import row_losses
from torch_lifelong.testing import check_learner
from torch_lifelong.testing.fixtures import related_tasks, taught

TASKS = synthetic.dictionary(n_tasks=12, n_rows=20).tasks()


class Sign(Head):
    """A user's head, which steps by the sign of the error."""

    def start(self, z):
        return z.new_zeros(*z.shape[:-2], z.shape[-1])

    def score(self, state, z):
        return (z @ state[..., None])[..., 0]

    def learn(self, state, z, y):
        return state + 0.1 * z * (y - (state * z).sum(-1)).sign()[..., None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        EWALL(Dictionary(2), OnlineGradient(0.1), n_particles=16),
        EWALL(
            Dictionary(2),
            OnlineNewton(loss="squared"),
            sampler="chain",
            rate=100,
            prediction="sampled",
        ),
        EWALL(Dictionary(2), OnlineRidge(loss="gaussian"), n_particles=16, standardize=True),
        EWALL(
            Dictionary(2), OnlineRidge(loss="squared"), n_particles=8, setting="batch_within_online"
        ),
        EWALL(Bank(projections(3)), OnlineRidge()),
        EWALL(Bank(projections(8, 3, identity=False)), ExponentialWeights(sample=True)),
    ],
)
def test_other_pairings_keep_the_rules(learner):
    learner.is_baseline = True  # a few random candidates need not beat each task alone
    check_learner(learner)


@pytest.mark.parametrize("family", [Dictionary(2, intercept=True), Bank(projections(3))])
@pytest.mark.parametrize("earlier", [0, 5])
def test_no_prediction_sees_its_own_or_a_later_label(family, earlier):
    learner = taught(EWALL(family, standardize=True), TASKS[:earlier])
    task = TASKS[-1]
    changed = task.replace(y=torch.cat([task.y[:9], 1e3 * task.y[9:] + 5]))
    one, other = (learner.solve(each).online_predictions for each in (task, changed))
    assert torch.equal(one[:10], other[:10])
    assert not torch.allclose(one[10:], other[10:])


def test_a_bank_has_the_exact_weights_also_after_a_revisit():
    bank, head = Bank(projections(4)), OnlineGradient(0.1)
    learner = taught(EWALL(bank, head, rate=3), [TASKS[0][:5], *TASKS[1:], TASKS[0][5:]])
    totals = sum(torch.stack([head.run(z, t.y).losses.mean() for z in bank(t.x)]) for t in TASKS)
    assert torch.allclose(learner.weights(), (-3 * totals).softmax(0))
    each = torch.stack([head.run(z, TASKS[1].y).predictions for z in bank(TASKS[1].x)])
    online = learner.solve(TASKS[1].replace(name="new")).online_predictions
    assert torch.allclose(online, learner.weights() @ each)


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (OnlineGradient(0.2), {"sampler": "chain", "steps": 30, "width": 0.5, "rate": 60}),
        (OnlineGradient(0.2), {"rate": 60}),
        (OnlineGradient(0.2), {}),
        (OnlineRidge(loss="squared"), {"rate": 60}),
        (OnlineRidge(loss="gaussian"), {"rate": 30}),
    ],
)
def test_the_samplers_match_the_posterior_on_a_grid(head, settings):
    stream = synthetic.dictionary(n_tasks=6, n_rows=8, n_features=3, n_components=1, seed=3)
    learner = taught(EWALL(Dictionary(1), head, n_particles=4000, **settings), stream.tasks())
    assert learner.committee.cloud.value.replayed > 0 or not settings

    # A Fibonacci lattice covers the sphere evenly.
    height, turn = np.linspace(-1, 1, 5000), np.arange(5000) * np.pi * (3 - 5**0.5)
    ring = np.sqrt(1 - height**2)
    grid = torch.tensor(np.stack([ring * np.cos(turn), ring * np.sin(turn), height], 1))
    totals = (
        head.run(torch.tensor(stream.x) @ grid[:, None, :, None], stream.y).losses.mean(2).sum(1)
    )
    exact = (-learner.committee.weights.value.rate * totals).softmax(0)

    def mass_near_the_mode(atoms, weights):
        nearness = (atoms @ grid[exact.argmax()]).abs()
        return torch.stack(
            [weights @ (nearness > cut).double() for cut in (0.5, 0.8, 0.9, 0.96, 0.99)]
        )

    found = mass_near_the_mode(learner.committee.cloud.value.atoms[..., 0], learner.weights())
    assert (found - mass_near_the_mode(grid, exact)).abs().max() < 0.04
    assert (found - mass_near_the_mode(grid, torch.full_like(exact, 1 / 5000))).abs().max() > 0.2


@pytest.mark.slow
def test_the_default_nears_the_oracle_on_the_papers_simulation():
    runs = [
        row_losses(synthetic.dictionary(seed=s), OnlineGradient(0.1), s, False) for s in range(3)
    ]
    total = {name: sum(run[name].sum() for run in runs) for name in runs[0]}
    assert total["default"] < min(1.1 * total["oracle"], total["each task alone"])


def test_a_summary_does_all_that_the_rows_would(monkeypatch):
    stream = [TASKS[0][:12], *TASKS[1:], TASKS[0][12:]]
    learner = taught(EWALL(Dictionary(2, intercept=True), OnlineRidge(loss="gaussian")), stream)
    assert max(len(past.rows) for past in learner.committee.pasts.values()) == 7
    atoms, head = learner.committee.cloud.value.atoms, learner.head
    runs = [head.run(learner.representation(task.x, atoms), task.y) for task in TASKS]
    assert torch.allclose(
        learner.committee.weights.value.totals, sum(r.losses.mean(1) for r in runs)
    )
    scores = head.score(runs[0].state, learner.representation(TASKS[1].x, atoms))
    assert torch.allclose(learner.predict("0", TASKS[1].x), learner.weights() @ scores)


def test_batch_within_online_weighs_training_risk_and_width():
    bank, task = Bank(projections(1)), TASKS[0]
    learner = EWALL(bank, OnlineRidge(loss="squared"), rate=1, setting="batch_within_online")
    learner.learn(task)
    expected = []
    for z in bank(task.x):
        fit = torch.linalg.solve(z.T @ z + torch.eye(z.shape[1]), z.T @ task.y)
        size = z.shape[1] + 1
        slack = 2 * np.sqrt(2 * (size * np.log(40 * np.e / size) + np.log(80)) / 20)
        expected.append((z @ fit - task.y).square().mean() + slack)
    assert torch.allclose(learner.weights(), (-torch.stack(expected)).softmax(0))
    with pytest.raises(InputError, match="OnlineGradient"):
        EWALL(bank, OnlineGradient(), setting="batch_within_online")


def test_online_to_batch_averages_or_draws_the_iterates():
    learner = taught(EWALL(Bank([nn.Identity()]), OnlineGradient(0.25)), [Task("a", [[1]], [1])])
    task = Task("b", [[1], [1], [1]], [4, 4, 4])  # the iterates are 0, 2 and 3
    assert learner.to_batch(task)([[3]]).item() == pytest.approx(5)
    assert {learner.to_batch(task, average=False, seed=s)([[1]]).item() for s in range(20)} == {
        0,
        2,
        3,
    }


def test_a_users_head_learns_the_dictionary():
    stream = synthetic.dictionary(n_tasks=25, n_rows=30, n_components=1)
    atom = taught(EWALL(Dictionary(1), Sign(), n_particles=16), stream.tasks()).components()[
        "atom 1"
    ]
    assert abs(atom.numpy() @ stream.atoms[:, 0]) > 0.95


@pytest.mark.parametrize("family", [Dictionary(2), Bank(projections(3))])
def test_huge_losses_leave_finite_weights_and_divergence_is_named(family):
    learner = taught(EWALL(family, OnlineGradient(0.1)), [t.replace(y=3e3 * t.y) for t in TASKS])
    assert learner.weights().sum() == pytest.approx(1)
    with pytest.raises(InputError, match=r"diverged on task 'wide'.*head\.step"):
        learner.learn(TASKS[0].replace(name="wide", x=100 * TASKS[0].x))
    assert "wide" not in learner


def test_a_bank_of_torch_layers_stays_frozen_and_saves(shops, tmp_path):
    net = nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(), nn.Linear(4, 2, False)
    )
    learner = EWALL(Bank([net.double(), nn.Identity()], intercept=True), standardize=True).train()
    model = Model(learner, "shop", "sold").learn(shops)
    assert net[1].num_batches_tracked == 0
    model.save(tmp_path)
    assert load(tmp_path).predict(shops).equals(model.predict(shops))


def test_binary_online_predictions_are_probabilities():
    *tasks, new = related_tasks("binary", 15, 60)
    chances = taught(EWALL(), tasks).solve(new).online_predictions
    assert chances[0] == 0.5
    assert ((chances > 0.5) == new.y).double().mean() > 0.7


@pytest.mark.parametrize(
    "family", [Dictionary(2, intercept=True), Bank([nn.Identity()], intercept=True)]
)
def test_standardising_suits_the_first_task_and_one_of_another_size(family):
    tasks = [t.replace(y=(100 if i else 1) * (5 + t.x[:, 0])) for i, t in enumerate(TASKS)]
    learner = taught(EWALL(family, OnlineRidge(0.01), standardize=True), tasks)
    for task in tasks[:2]:
        assert (learner.predict(task.name, task.x) / task.y - 1).abs().mean() < 0.03


def test_clipping_does_not_hide_divergence():
    with pytest.raises(InputError, match="diverged"):
        EWALL(Bank([nn.Identity()]), OnlineGradient(5, clip=1)).learn(TASKS[0])


def test_a_loss_that_is_undefined_at_zero_never_meets_the_padding():
    head = OnlineGradient(loss=lambda scores, y: (scores - y).abs() / y)
    tasks = [task.replace(y=task.y + 3)[: 12 + i] for i, task in enumerate(TASKS[:6])]
    learner = taught(EWALL(Dictionary(1, intercept=True), head, n_particles=8), tasks)
    assert learner.committee.cloud.value.replayed > 0
    assert learner.weights().isfinite().all()
