from collections import Counter
from functools import partial

import pytest
import torch

from torch_lifelong.core import probes
from torch_lifelong.curricula import (
    Diversity,
    DiversityPP,
    InfoMax,
    Largest,
    Random,
    TargetedInfoMax,
)
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError
from torch_lifelong.learners import ELLA, Hierarchical, Isolated
from torch_lifelong.testing.fixtures import related_tasks, taught

SELECTORS = [InfoMax, Diversity, DiversityPP, partial(TargetedInfoMax, ["task 9"])]


def order(curriculum, learner, tasks):
    curriculum.start(learner, tasks)
    pool, chosen = dict(enumerate(tasks)), []
    while pool:
        chosen.append(curriculum.choose(learner, pool))
        learner.learn(pool.pop(chosen[-1]))
    return chosen


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("make", [Hierarchical, lambda: ELLA(2)])
@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
def test_nothing_beyond_the_probe_reaches_a_selector(selector, make, kind):
    tasks = related_tasks(kind, 12)
    learner = taught(make(), tasks[:4])

    def spoiled(task, start):
        y = torch.cat([task.y[:start], task.y[start:].flip(0)])
        return task.replace(y=y, x=torch.cat([task.x[:start], task.x[start:] * 7]))

    def scores(start):
        curriculum = selector(probe=6)
        curriculum.start(learner, [spoiled(task, start) for task in tasks[4:]])
        return curriculum.scores(learner, range(8))

    assert torch.equal(scores(20), scores(6))
    assert not torch.equal(scores(20), scores(5))


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("make", [Hierarchical, lambda: ELLA(2)])
def test_every_task_is_taken_once_and_fitted_once(selector, make, monkeypatch):
    fits, fit = Counter(), probes._own_fit
    monkeypatch.setattr(probes, "_own_fit", lambda task: fits.update([task.name]) or fit(task))
    tasks = related_tasks("binary", 10)
    chosen = order(selector(probe=500), make(), tasks)
    assert sorted(chosen) == list(range(10))
    assert fits.total() <= 11  # a target is fitted as a target too


def test_ties_follow_the_seed_as_random_order_does():
    task = related_tasks("regression", 1)[0]
    twins = [task.replace(name=str(copy)) for copy in range(7)]
    orders = [order(InfoMax(seed=seed), Hierarchical(), twins) for seed in (0, 1)]
    assert orders == [order(Random(seed), Isolated(), twins) for seed in (0, 1)]
    assert orders[0] != orders[1]


def test_diversity_pp_draws_by_squared_misfit():
    draws = Counter(
        DiversityPP()._select(torch.tensor([1.0, 0.0, 3.0]), turn) for turn in range(2000)
    )
    assert (draws[0] / 2000, draws[1]) == (pytest.approx(0.1, abs=0.02), 0)


def test_largest_goes_by_size():
    tasks = [
        task[:size] for task, size in zip(related_tasks("regression", 3), [4, 9, 6], strict=True)
    ]
    assert order(Largest(), Isolated(), tasks) == [1, 2, 0]


def test_a_target_draws_its_own_cluster_and_is_learned_last():
    stream = synthetic.clustered(n_tasks=50, n_rows=30, n_components=3, n_features=6)
    cluster = stream.codes.argmax(1)
    target = cluster.tolist().index(2)
    chosen = order(TargetedInfoMax(str(target)), ELLA(3), stream.tasks())
    assert chosen[-1] == target
    assert (cluster[chosen[3:11]] == 2).mean() > 2 * (cluster == 2).mean()


@pytest.mark.parametrize(
    ("start", "named"),
    [
        (lambda tasks: InfoMax().start(Isolated(), tasks), "Isolated does not"),
        (lambda tasks: InfoMax().start(ELLA(), []), "no candidate"),
        (lambda tasks: TargetedInfoMax(["hull"]).start(ELLA(), tasks), "no target task 'hull'"),
        (lambda tasks: TargetedInfoMax([]), "one or more"),
        (lambda tasks: Diversity(probe=0), "probe"),
    ],
)
def test_what_cannot_work_is_named(start, named):
    with pytest.raises(InputError, match=named):
        start(related_tasks("regression"))
