from functools import partial

import pytest
import torch

from torch_lifelong.learners import ELLA, Hierarchical
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught

MAKERS = [Hierarchical, partial(Hierarchical, full_width=4), partial(ELLA, 2)]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("place", [0, 7])
def test_forgetting_is_close_to_never_having_learned(make, kind, place):
    tasks = related_tasks(kind, 12, 40)
    odd = tasks.pop(place)
    odd = odd.replace(x=odd.x * 3 + 2, y=odd.y * 30 if kind == "regression" else odd.y)
    learner, never = taught(make(), [*tasks[:place], odd, *tasks[place:]]), taught(make(), tasks)

    def gap():
        pairs = [(None, tasks[0].x), *((task.name, task.x) for task in tasks)]
        return torch.stack([learner.predict(*p) - never.predict(*p) for p in pairs]).abs().mean()

    before = gap()
    learner.forget(odd.name)
    assert learner.names == never.names
    # A logistic summary was made about a point that the forgotten task helped to choose,
    # and ELLA's basis follows such small changes further.
    assert gap() < (1e-7 if kind == "regression" else 0.08 if make is MAKERS[2] else before)
    with pytest.raises(KeyError):
        learner.predict(odd.name, odd.x)
    assert len(taught(learner, [odd, tasks[0]]).names) == 12


@pytest.mark.parametrize("make", MAKERS)
def test_neither_the_name_nor_its_own_labels_stay_in_the_state(make):
    *tasks, last = related_tasks("multiclass")
    learner = taught(make(), [*tasks, last.replace(name="secret", classes=(0, 1, "secret label"))])
    learner.forget("secret")
    assert not any(b"secret" in each.numpy().tobytes() for each in saved(learner).values())


@pytest.mark.parametrize("make", MAKERS)
def test_an_unknown_name_changes_nothing_and_the_last_leaves_a_fresh_learner(make):
    tasks = related_tasks("regression")
    learner = taught(make(), tasks)
    before = saved(learner)
    with pytest.raises(KeyError, match="nobody"):
        learner.forget(tasks[0].name, "nobody")
    expect_same(saved(learner), before, "a refusal changed the state")
    learner.forget(*learner.names)
    expect_same(saved(learner), saved(make()), "something was left")
