"""A learner writes the single methods or the batched ones, and is used through both."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import stats

from torch_lifelong import Task
from torch_lifelong.core.bandit import Bandit
from torch_lifelong.core.predictor import Asked
from torch_lifelong.core.probes import Probes
from torch_lifelong.core.schema import Schema
from torch_lifelong.curricula import VarianceReduction
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Auto, Hierarchical, Isolated, Learner, Records
from torch_lifelong.learners.auto.ensemble import Ensemble
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught


class Level(NamedTuple):
    value: torch.Tensor


class TaskMean(Learner):
    """Writes the single methods, and notes how many tasks it knew as each one was absorbed."""

    def __init__(self):
        super().__init__()
        self.levels, self.n_known = Records(Level), []

    def fit_task(self, task):
        return lambda x: task.y.mean().expand(len(x)), task.y.mean()

    def absorb(self, task, statistics):
        if task.name == "bad":
            raise RuntimeError("It failed.")
        self.n_known.append(len(self.names))
        self.levels[task.name] = Level(statistics)

    def predictor(self, name):
        return lambda x: self.levels[name].value.expand(len(x))


def test_a_learner_that_writes_neither_form_is_refused():
    class Incomplete(Learner):
        fit_task, predictor = TaskMean.fit_task, TaskMean.predictor

    with pytest.raises(TypeError, match="Incomplete must define either absorb or absorb_batch"):
        Incomplete()


def test_the_batched_methods_loop_over_the_single_ones():
    tasks = [Task(name, [[0], [1]], [y, y + 2]) for name, y in zip("abc", (0, 10, 20), strict=True)]
    learner, x = TaskMean(), torch.zeros(3, 1).double()
    solutions = learner.solve_many(tasks)
    assert torch.cat(solutions.predict([x[:1], x[:0], x[:2]])).tolist() == [1, 21, 21]
    learner.update_many(solutions)
    assert (learner.names, learner.n_updates, learner.n_known) == (["a", "b", "c"], 3, [0, 1, 2])
    assert learner.batch_predictor(["c", "b"])(x, [1, 2]).tolist() == [21, 11, 11]

    before = saved(learner)
    with pytest.raises(RuntimeError, match="It failed"):
        learner.update_many(learner.solve_many([tasks[0].replace(name=n) for n in ("d", "bad")]))
    expect_same(before, saved(learner), "half of a batch was learned")


def test_a_batch_that_does_not_suit_the_learner_is_solved_task_by_task():
    tasks, learner = related_tasks("multiclass", 3), Isolated()
    learner.update_many(learner.solve_many(tasks))
    expect_same(saved(learner), saved(taught(Isolated(), tasks)), "they differ")


@pytest.mark.parametrize("method", ["fit_task", "absorb", "learn", "update"])
def test_a_mixin_that_overrides_a_single_method_sees_every_task(method):
    calls = []

    def counted(self, *arguments):
        calls.append(method)
        return getattr(Isolated, method)(self, *arguments)

    learner = type("Counting", (type("Mixin", (), {method: counted}), Isolated), {})()
    learner.learn_many(related_tasks("regression", 20, 5))
    assert len(calls) == 20


def test_a_subclass_keeps_its_own_predictions_and_intervals():
    class Shifted(Hierarchical):
        def predictor(self, name):
            predict = super().predictor(name)
            return lambda x: predict(x) + 100

        def predict_interval(self, name, x, level=0.9):
            return torch.full((len(x),), -level).double(), torch.full((len(x),), level).double()

    tasks = related_tasks("regression", 2)
    learner, plain, x = taught(Shifted(), tasks), taught(Hierarchical(), tasks), tasks[0].x[:1]
    expected = [[float(plain.predict(name, x)) + 100, -0.5, 0.5] for name in plain.names]
    predictions = torch.cat(learner.predict_many(plain.names, [x, x], 0.5))
    np.testing.assert_allclose(predictions, expected)


def test_a_first_batch_predicts_the_same_after_it_is_learned():
    tasks, learner = related_tasks("regression", 4), Hierarchical()
    xs = [task.x for task in tasks]
    expected, solutions = learner.solve_many(tasks).predict(xs), learner.solve_many(tasks)
    learner.update_many(solutions)
    torch.testing.assert_close(solutions.predict(xs), expected)


def test_hierarchical_quantiles_are_those_of_students_distribution():
    tasks = [task[:n] for task, n in zip(related_tasks("regression"), range(3, 21, 3), strict=True)]
    learner, x = taught(Hierarchical(), tasks), tasks[0].x
    prior, expected = learner.predictor(None).prior, []
    for task in tasks:
        residuals = learner.residuals[task.name]
        ratio, rows, new = residuals.ratio(prior.noise), *map(prior.moments.design, (task.x, x))
        noise = ratio * torch.eye(len(task))
        gain = prior.covariance @ rows.T @ torch.inverse(rows @ prior.covariance @ rows.T + noise)
        level, left = prior.moments.mean[-1], torch.eye(rows.shape[1]) - gain @ rows
        weights = prior.mean[:, 0] + gain @ (task.y - level - rows @ prior.mean[:, 0])
        covariance = left @ prior.covariance + left @ prior.mean_covariance @ left.T
        deviation = (prior.noise * (ratio + (new @ covariance * new).sum(1))).sqrt()
        student = stats.t(float(residuals.freedom) + 12, new @ weights + level, deviation)
        expected.append(student.ppf(np.array([[0.5, 0.1, 0.9, 0.25, 0.75, 0.02, 0.5]]).T).T)
    asked = Asked([0.8, 0.5], [0.02, 0.5])
    columns = learner.predict_grouped(learner.names, x.repeat(6, 1), [len(x)] * 6, asked)
    np.testing.assert_allclose(columns, np.concatenate(expected), rtol=1e-6)


def test_auto_gives_all_levels_and_quantiles_from_one_pass(monkeypatch):
    tasks = related_tasks("regression", 3, 10)
    learner, x = taught(Auto(), tasks[:1]), tasks[0].x
    name, passes, moments = tasks[0].name, [], Ensemble.moments
    wide, narrow = (learner.predict_interval(name, x, level) for level in (0.9, 0.5))
    expected = torch.stack([learner.predict(name, x), *wide, *narrow, wide[1]], 1)
    monkeypatch.setattr(Ensemble, "moments", lambda *args: passes.append(1) or moments(*args))
    columns = learner.predict_grouped([name, name], x, [4, 6], Asked([0.9, 0.5], [0.95]))
    torch.testing.assert_close(columns, expected)
    assert len(passes) == 1


KEYED = Schema(tuple(range(8)), key=7)


def keyed_tasks(n_tasks, scale=1.0):
    """Tasks whose last column is a key, which no model may read."""
    tasks = related_tasks("regression", n_tasks, 10)
    scales = torch.tensor([1.0] * 7 + [scale]).double()
    return [task.replace(x=task.x * scales, schema=KEYED) for task in tasks]


def test_auto_takes_its_schema_from_the_first_task_that_it_learns():
    (first, second), learner = keyed_tasks(2), Auto()
    solution = learner.solve(first)
    assert learner.schema == Schema()
    other_keys = first.x.index_fill(1, torch.tensor(7), 1e3)
    torch.testing.assert_close(solution.predict(other_keys), solution.predict(first.x))
    learner.update(solution)
    assert learner.schema == learner.rows_of(first.name).schema == KEYED

    plain = Task("plain", second.x, second.y)
    assert learner.solve(plain).task.schema == KEYED
    with pytest.raises(InputError, match="another time, parent"):
        learner.learn(second.replace(schema=KEYED._replace(time=0)))
    assert learner.names == [first.name]


def test_roles_that_auto_has_forgotten_do_not_reach_later_tasks():
    learner = taught(Auto(full_width=4), keyed_tasks(1))
    learner.forget(*learner.names)
    tasks = [task.replace(schema=KEYED._replace(key=None)) for task in keyed_tasks(3)]
    learner.learn_many(tasks, 3)
    expected = taught(Auto(full_width=4), tasks).predict(tasks[2].name, tasks[0].x)
    torch.testing.assert_close(learner.predict(tasks[2].name, tasks[0].x), expected)


def test_roles_hold_before_anything_is_learned():
    tasks = keyed_tasks(6)
    assert not Probes.shown_to(Auto(), tasks, 5).tasks[0].x[:, 7].any()
    assert Probes.shown_to(Hierarchical(), tasks, 5).tasks[0].x[:, 7].all()
    assert Auto().play(Bandit.of(tasks[0]))[0].task.schema == KEYED

    def first_choice(tasks):
        learner, curriculum = Auto(), VarianceReduction()
        curriculum.start(learner, tasks)
        return curriculum.choose(learner, dict(enumerate(tasks)))

    # Only one task's keys vary, which would make it the most informative if they were features.
    usual = first_choice(constant := keyed_tasks(6, scale=0.0))
    for position in range(6):
        assert (
            first_choice([*constant[:position], tasks[position], *constant[position + 1 :]])
            == usual
        )
