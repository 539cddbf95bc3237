from itertools import islice

import pytest
import torch

from torch_lifelong.core.mixed_model import MixedModelPosterior
from torch_lifelong.curricula import TargetedVarianceReduction, VarianceReduction, design
from torch_lifelong.curricula.design import RowGains, TaskGains
from torch_lifelong.curricula.posterior import Posterior
from torch_lifelong.curricula.stream import TaskStream
from torch_lifelong.curricula.variance import greedy
from torch_lifelong.learners import ELLA, Auto, Hierarchical
from torch_lifelong.testing.fixtures import related_tasks

SIZES, HEIGHTS, P, K = [3, 6, 1, 0, 4], [2, 0, 5, 3, 0], 3, 2


def scene(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    roots, n = normal(K + 1, P, P), sum(SIZES)
    covariances, importance = roots @ roots.mT, normal(5).exp()
    rows = normal(n, P), normal(n).exp(), normal(sum(HEIGHTS), P), HEIGHTS
    n_rows = torch.tensor(HEIGHTS).double()
    beliefs = MixedModelPosterior(
        *rows, n_rows, normal(5).exp(), covariances[1:], normal(5, K), covariances[0]
    )
    return beliefs, importance, Posterior(beliefs, SIZES, importance, torch.ones(5).double())


def dense_error(beliefs, importance, bought):
    """Condition the joint covariance of all tasks' weights on all labels at once."""
    prior = torch.kron(torch.eye(5), beliefs.own)
    for loadings, shared in zip(beliefs.loadings.T, beliefs.shared, strict=True):
        prior += torch.kron(loadings.outer(loadings), shared)
    rows, marks = beliefs.design * beliefs.curvature.sqrt()[:, None], torch.zeros(sum(SIZES))
    marks[list(bought)] = 1
    precisions, inputs = [], []
    parts = zip(rows.split(SIZES), marks.split(SIZES), beliefs.learned.split(HEIGHTS), strict=True)
    for task, (x, own, old) in enumerate(parts):
        precisions.append(((x.T * own) @ x + old.T @ old) / beliefs.dispersion[task])
        inputs.append((x.T @ x + old.T @ old) * importance[task] / (len(x) + len(old)))
    posterior = (prior.inverse() + torch.block_diag(*precisions)).inverse()
    return float((posterior * torch.block_diag(*inputs)).sum())


@pytest.mark.parametrize("shortlist", [512, 14])
@pytest.mark.parametrize("seed", range(3))
def test_rows_are_chosen_as_by_dense_conditioning(seed, shortlist, monkeypatch):
    monkeypatch.setattr(design, "SHORTLIST", shortlist)
    beliefs, importance, posterior = scene(seed)
    assert float(posterior.error()) == pytest.approx(dense_error(beliefs, importance, []))
    costs, bought = torch.linspace(1, 2, sum(SIZES)).double(), []
    for row, gain in islice(greedy(RowGains(posterior), costs), 10):
        before = dense_error(beliefs, importance, bought)
        falls = torch.tensor(
            [before - dense_error(beliefs, importance, [*bought, r]) for r in range(sum(SIZES))]
        )
        assert (row, gain) == (int((falls / costs).argmax()), pytest.approx(float(falls[row])))
        bought.append(row)
    assert len(bought) == 10


@pytest.mark.parametrize("seed", range(3))
def test_the_gains_of_tasks_are_those_of_dense_conditioning(seed):
    beliefs, importance, posterior = scene(seed)
    rows, bought = torch.arange(sum(SIZES)).split(SIZES), []
    for task, gain in greedy(TaskGains(posterior), torch.ones(5).double()):
        before = dense_error(beliefs, importance, bought)
        bought += rows[task].tolist()
        assert gain == pytest.approx(before - dense_error(beliefs, importance, bought), abs=1e-9)
    assert len(bought) == sum(SIZES)


def test_a_task_also_gains_by_what_it_tells_of_an_uncertain_covariance():
    beliefs, importance, certain = scene(0)
    unsure = Posterior(beliefs._replace(dof=3.0), SIZES, importance, certain.counts)
    more = TaskGains(unsure).gains() - TaskGains(certain).gains()
    assert (more > 1e-9).tolist() == [size > 0 for size in SIZES]


@pytest.mark.parametrize("probe", [0, 4])
@pytest.mark.parametrize("kind", ["regression", "binary"])
@pytest.mark.parametrize("make", [Auto, Hierarchical, ELLA])
def test_no_unbought_label_reaches_a_selector(make, kind, probe):
    tasks = [task[: 12 + index] for index, task in enumerate(related_tasks(kind, 9, 30))]

    def order(tasks):
        aimed = TargetedVarianceReduction([tasks[0].name], probe)
        stream = TaskStream(make(), tasks).start(aimed if probe else VarianceReduction(), 4)
        list(stream)
        return stream.order

    def spoiled(task):
        hidden = task.y[probe:]
        other = 1 - hidden if kind == "binary" else 1e3 * hidden.flip(0)
        return task.replace(y=torch.cat([task.y[:probe], other]))

    bought = order(tasks)
    assert order([t if i in bought[:-1] else spoiled(t) for i, t in enumerate(tasks)]) == bought
