import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from torch_lifelong import Task
from torch_lifelong.learners import ELLA, Hierarchical
from torch_lifelong.testing.fixtures import WIDTH, related_tasks, taught


@pytest.mark.slow
@pytest.mark.parametrize("make", [Hierarchical, ELLA])
@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_units_do_not_matter(make, kind, seed):
    random = np.random.default_rng(seed)
    scale = torch.from_numpy(random.choice([-1, 1], WIDTH) * 10 ** random.uniform(-8, 8, WIDTH))
    shift = scale * torch.from_numpy(random.normal(size=WIDTH)) * 1e4
    gain, level = (10 ** random.uniform(-8, 8), 1e3) if kind == "regression" else (1, 0)
    tasks = related_tasks(kind, 20, 12, seed)
    for index, task in enumerate(tasks):
        task.x[:, 0] = index // 3  # varies only between tasks, and not at first
    other = [t.replace(x=t.x * scale + shift, y=(t.y + level) * gain) for t in tasks]
    for name in ("task 0", None):
        expected = taught(make(), tasks).predict(name, tasks[7].x)
        found = taught(make(), other).predict(name, other[7].x) / gain - level
        assert torch.allclose(found, expected, atol=1e-5)


def test_a_prediction_is_the_textbook_posterior_of_all_the_tasks_rows():
    tasks = related_tasks("regression", 10, 30)
    learner = taught(Hierarchical(), [tasks[0][:4], *tasks[1:], tasks[0][4:]])
    prior, moments = learner.predictor(None).prior, learner.frame.value
    x, y = moments.design(tasks[0].x), tasks[0].y - moments.mean[-1]
    precision = prior.covariance.inverse() * learner.residuals["task 0"].ratio(prior.noise)
    weights = torch.linalg.solve(x.T @ x + precision, x.T @ y + precision @ prior.mean[:, 0])
    assert torch.allclose(learner.predict("task 0", tasks[0].x), x @ weights + moments.mean[-1])


def random_coefficients(n_tasks, n_rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n_tasks, n_rows, 3))
    slopes = [1, -2, 0] + 0.5 * random.normal(size=(n_tasks, 1, 3))
    y = 10 + 2 * random.normal(size=(n_tasks, 1)) + (x * slopes).sum(2)
    y += 0.7 * random.normal(size=y.shape)
    return [Task(str(t), x[t], y[t]) for t in range(n_tasks)]


@pytest.mark.slow
def test_one_pass_finds_what_batch_maximum_likelihood_does():
    tasks = random_coefficients(200, 8)
    learner = taught(Hierarchical(), tasks)
    x = np.stack([learner.frame.value.design(task.x) for task in tasks])
    y = np.stack([task.y - learner.frame.value.mean[-1] for task in tasks])

    def deviance(values):
        noise, intercept, slope = np.exp(values[:3])
        covariance = x * [intercept, slope, slope, slope] @ x.mT + noise * np.eye(8)
        errors = (y - x @ values[3:])[..., None]
        fit = (errors * np.linalg.solve(covariance, errors)).sum()
        return fit + np.linalg.slogdet(covariance)[1].sum()

    best = minimize(deviance, np.zeros(7)).x
    prior = learner.predictor(None).prior
    variances = prior.noise * prior.covariance.diagonal()
    found = [prior.noise, variances[0], variances[1:].mean()]
    assert np.allclose(found, np.exp(best[:3]), rtol=0.1)
    assert np.allclose(prior.mean[:, 0], best[3:], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_cover_as_they_say_for_known_and_unseen_tasks(level):
    tasks = random_coefficients(500, 25)
    learner = taught(Hierarchical(), [task[:5] for task in tasks[:200]])

    def coverage(pairs):
        ends = [(learner.predict_interval(name, t.x, level), t.y) for name, t in pairs]
        return torch.cat([(low < y) & (y < high) for (low, high), y in ends]).double().mean()

    assert coverage((t.name, t[5:]) for t in tasks[:200]) == pytest.approx(level, abs=0.03)
    assert coverage((None, t) for t in tasks[200:]) == pytest.approx(level, abs=0.05)


def test_the_first_task_improves_as_others_arrive():
    first, *others = related_tasks("regression", 40, 100)
    learner = Hierarchical()
    on_arrival = learner.learn(first[:5]).predict(first.x)
    later = taught(learner, others).predict(first.name, first.x)
    assert (later - first.y).square().mean() < 0.5 * (on_arrival - first.y).square().mean()


def test_labels_are_matched_by_name_and_not_by_column():
    *tasks, new = related_tasks("multiclass", 20, 60)
    learner = taught(Hierarchical(), [task.with_classes((2, 0, 1)) for task in tasks])
    guesses = learner.solve(new[:1]).predict(new.x).argmax(1)
    assert (guesses == new.y).double().mean() > 0.6


@pytest.mark.parametrize("spoiled", [0, 20])
def test_a_wild_value_in_one_task_leaves_the_others_alone(spoiled):
    tasks = random_coefficients(40, 40)
    train = [task[:10] for task in tasks]
    clean = taught(Hierarchical(), train)
    train[spoiled].y[3] = 9999
    dirty = taught(Hierarchical(), train)

    def error(learner):
        return np.mean([(learner.predict(t.name, t.x) - t.y)[10:].std() for t in tasks[21:]])

    assert error(dirty) < 1.03 * error(clean)


def test_intervals_stay_narrow_when_levels_differ_hugely():
    tasks = [t.replace(y=t.y + 1e3 * int(t.name)) for t in random_coefficients(30, 20)]
    lower, upper = taught(Hierarchical(), tasks).predict_interval("3", tasks[3].x)
    assert (upper - lower).mean() < 4
