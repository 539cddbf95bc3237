"""Each member gains where its structure is there, and the bank loses little where none is."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from tests.support.wide import N_SCORED, WIDTH, classes, error, groups, taught
from torch_lifelong import Task
from torch_lifelong.learners import Auto, Isolated
from torch_lifelong.testing import check_learner

STREAMS = {
    "metric": partial(classes, pool=5000, loud=8, shots=3),
    "like classes": classes,
    "same label": partial(classes, pool=40, named=True),
    "shared model": partial(groups, n_groups=1, n_rows=8),
    "clusters": partial(groups, n_rows=8, n_tasks=100),
}


@cache
def learned(member):
    tasks = STREAMS[member]()
    return taught(Auto(), tasks), tasks


@pytest.mark.parametrize("member", STREAMS)
def test_the_member_that_suits_a_stream_wins_and_lowers_the_error(member):
    learner, tasks = learned(member)
    weights = learner.member_weights()
    assert max(weights, key=weights.get) == member
    assert sum(weights.values()) == pytest.approx(1)
    assert error(learner, tasks) < 0.75 * error(taught(Isolated(), tasks), tasks)


@pytest.mark.parametrize(
    "make",
    [
        partial(classes, pool=5000, shots=3),
        partial(groups, n_groups=60),
        partial(groups, n_groups=60, kind="binary"),
    ],
)
def test_tasks_that_share_nothing_lose_nothing(make):
    tasks = make()
    assert error(taught(Auto(), tasks), tasks) < 1.03 * error(taught(Isolated(), tasks), tasks)


def test_single_rows_of_classes_still_gain():
    tasks = classes(n_tasks=80, shots=1)
    assert error(taught(Auto(), tasks), tasks) < 0.8 * error(taught(Isolated(), tasks), tasks)


def test_a_class_borrows_from_the_same_class_under_other_names():
    learner, _ = learned("like classes")
    truth = {task.name: task.y[:3].tolist() for task in classes(named=True)}
    names = {task.name: task.classes for task in classes(named=True)}

    def real(task, label):
        return names[task][truth[task][label]]

    loans = [loan for name in learner.names for loan in learner.borrowed(name, 1)]
    right = [real(*loan[:2]) == real(*loan[2:4]) for loan in loans]
    assert len(loans) > 100
    assert np.mean(right) > 0.8  # among 12
    assert all(loan.task != loan.from_task for loan in loans)


def test_a_task_borrows_from_its_own_group():
    learner, _ = learned("clusters")
    loans = [loan for name in learner.names[:20] for loan in learner.borrowed(name)]
    assert len(loans) == 60
    assert np.mean([(int(loan.task) - int(loan.from_task)) % 2 == 0 for loan in loans]) > 0.9


def test_an_odd_task_falls_back_on_its_own_fit():
    tasks = classes(pool=3, named=True, n_tasks=30)
    odd = classes(pool=3, named=True, n_tasks=1, shots=15)[0]
    odd = odd.replace(name="odd", y=(odd.y + 1) % 3)
    learner = taught(Auto(), tasks)
    learner.learn(odd[:-N_SCORED])
    assert error(learner, [odd]) < 0.1


def test_a_wild_target_spoils_only_its_own_task():
    clean, tasks = learned("shared model")
    wild = tasks[0].replace(y=tasks[0].y.index_fill(0, torch.tensor([0]), 1e7))
    assert error(taught(Auto(), [wild, *tasks[1:]]), tasks[1:]) < 1.1 * error(clean, tasks[1:])


def test_the_units_of_columns_and_of_the_target_do_not_matter():
    clean, tasks = learned("shared model")
    units = 10.0 ** torch.linspace(-4, 4, WIDTH)
    scaled = [task.replace(x=(task.x + 50) * units, y=1e6 * task.y + 1e9) for task in tasks]
    assert error(taught(Auto(), scaled), scaled) / 1e6 == pytest.approx(
        error(clean, tasks), rel=0.05
    )


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_few_columns_that_matter_are_found_among_many(kind, is_shared):
    random, tasks = np.random.default_rng(0), []
    for number in range(10):
        x = random.normal(size=(30 + N_SCORED, 3 * WIDTH))
        scores = x[:, :3] @ (np.eye(3) if is_shared else random.normal(size=(3, 3)))
        y = {"regression": scores[:, 0], "binary": scores[:, 0] > 0, "multiclass": scores.argmax(1)}
        tasks.append(Task(str(number), x, y[kind] + 0, kind))
    assert error(taught(Auto(), tasks), tasks) < 0.6 * error(taught(Isolated(), tasks), tasks)


@pytest.mark.parametrize("name", ["known", None])
def test_intervals_cover_their_share(name):
    learner, tasks = learned("clusters")
    covered = []
    for task in (task[-N_SCORED:] for task in tasks):
        lower, upper = learner.predict_interval(name and task.name, task.x, 0.8)
        covered.append((lower < task.y) & (task.y < upper))
    assert float(torch.cat(covered).double().mean()) == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(
    "make", [partial(classes, pool=5000, shots=4), partial(groups, kind="binary")]
)
def test_probabilities_are_calibrated(make):
    tasks = make()
    learner = taught(Auto(), tasks)
    chances = torch.cat([learner.predict(task.name, task.x[-N_SCORED:]) for task in tasks])
    sure = chances.amax(1) if chances.ndim == 2 else chances.maximum(1 - chances)
    assert float(sure.mean()) == pytest.approx(1 - error(learner, tasks), abs=0.06)


def test_the_interval_of_a_probability_narrows_with_the_rows():
    few, many = (groups(n_tasks=1, n_rows=n, kind="binary")[0] for n in (10, 1000))
    learner = taught(Auto(), [few, many.replace(name="many")])
    widths = []
    for name in ("0", "many"):
        lower, upper = learner.predict_interval(name, few.x)
        assert ((lower <= learner.predict(name, few.x)) & (upper <= 1)).all()
        widths.append((upper.logit() - lower.logit()).mean())
    assert widths[1] < widths[0] / 1.5


def test_a_task_with_no_rows_is_classified_among_all_labels():
    learner, tasks = learned("same label")
    labels, right = learner.classes(None), []
    for task in (task[-N_SCORED:] for task in tasks):
        guesses = learner.predict(None, task.x).argmax(1)
        right += [
            labels[guess] == task.classes[y] for guess, y in zip(guesses, task.y, strict=True)
        ]
    assert np.mean(right) > 0.5  # among about 40


def test_many_tasks_of_one_row_are_learned():
    tasks = groups(n_tasks=300, n_rows=4, n_groups=1)
    tasks = [task[3:] if int(task.name) % 3 else task for task in tasks]
    assert error(taught(Auto(), tasks), tasks) < 0.65  # The noise is 0.5, and the signal 1.


def test_a_new_task_gains_by_what_explains_the_levels_of_tasks():
    random, tasks = np.random.default_rng(0), []
    axis = random.normal(size=WIDTH)
    for number, level in enumerate(random.normal(size=41)):
        x = level * axis + random.normal(size=(10 + N_SCORED, WIDTH))
        tasks.append(Task(str(number), x, level + 0.1 * random.normal(size=len(x))))
    learner = taught(Auto(), tasks[:30])
    errors = torch.cat([learner.predict(None, task.x) - task.y for task in tasks[30:]])
    assert errors.square().mean().sqrt() < 0.25
    assert error(learner, tasks[:30]) < 0.12


def test_tasks_that_keep_to_one_label_are_expected_to():
    random, tasks = np.random.default_rng(0), []
    for number in range(100):
        y = np.where(random.random(2 + N_SCORED) < 0.95, number % 8, random.integers(8))
        x = random.normal(size=(len(y), WIDTH))
        tasks.append(Task(str(number), x, y, "multiclass", range(8)))
    learner = taught(Auto(), tasks)
    sure = torch.cat([learner.predict(task.name, task.x[2:]).amax(1) for task in tasks])
    assert 0.85 < sure.mean() < 0.99


def test_a_member_that_finds_nothing_to_borrow_gets_no_credit():
    weights = taught(Auto(), classes(pool=5000, loud=8, named=True)).member_weights()
    assert weights["same label"] < 0.02
    assert weights["like classes"] < 0.1


def test_ordered_classes_on_one_axis_keep_their_middle():
    random = np.random.default_rng(0)
    axis, y = random.normal(size=WIDTH), np.arange(9 + N_SCORED) % 3
    rows = (np.outer(y + 0.15 * random.normal(size=len(y)), axis) for _ in range(10))
    tasks = [
        Task(str(n), x + 0.05 * random.normal(size=x.shape), y, "multiclass")
        for n, x in enumerate(rows)
    ]
    assert error(taught(Auto(), tasks), tasks) < 0.05


@pytest.mark.slow
def test_the_bank_keeps_the_rules_of_a_learner():
    check_learner(partial(Auto, full_width=4))
