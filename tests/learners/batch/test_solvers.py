"""The batch learners' convex steps against SciPy, and their gradients against autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_lifelong.learners.batch.centre import HYPERPRIOR, Rotated, fit_centre
from torch_lifelong.learners.batch.quadratics import LogLosses, ridge_slopes, settle
from torch_lifelong.learners.dictionary.sparse_coding import atoms_gradient, fit_atoms
from torch_lifelong.learners.incremental_ridge import metric_gradient, metric_slopes, project_trace
from torch_lifelong.numerics.basis import solve_batch
from torch_lifelong.numerics.hedge import FixedShare
from torch_lifelong.numerics.lasso import lasso_within
from torch_lifelong.numerics.logistic import INTERCEPT_VARIANCE
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.summary import Summary

seeds = st.integers(0, 10_000)


def normal(seed):
    random = np.random.default_rng(seed)
    return lambda *shape: torch.from_numpy(random.normal(size=shape))


def least(loss, start, room=None, **options):
    """Return SciPy's minimum of a loss over tensors whose `room` is not negative."""

    def with_gradient(flat):
        point = torch.tensor(flat.reshape(start.shape), requires_grad=True)
        value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy().ravel()

    if room:
        options["constraints"] = {"type": "ineq", "fun": lambda x: room(x.reshape(start.shape))}
    settings = {"ftol": 1e-13, "maxiter": 1000}
    flat = start.numpy().ravel()
    return minimize(with_gradient, flat, jac=True, method="SLSQP", options=settings, **options).fun


@given(seeds, st.sampled_from([0.1, 1.0, 20.0]), st.sampled_from([2, 9]))
def test_the_constrained_lasso_matches_scipy(seed, radius, n_rows):
    draw = normal(seed)
    x, y = draw(n_rows, 4), draw(n_rows)

    def loss(code):
        return (x @ code - y).square().sum()

    code = lasso_within((x.T @ x)[None], (y @ x)[None], radius)[0]
    best = least(
        lambda parts: loss(parts[0] - parts[1]),
        torch.zeros(2, 4).double(),
        lambda parts: radius - parts.sum(),
        bounds=[(0, None)] * 8,
    )
    assert code.abs().sum() <= radius + 1e-9
    assert loss(code) == pytest.approx(best, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("d", "k"), [(4, 2), (60, 4)], ids=["direct", "iterative"])
def test_the_batch_basis_matches_scipy(d, k):
    draw = normal(0)
    factor, target, codes = draw(9, 6, d), draw(9, 6, 1), draw(9, k)

    def loss(basis):
        errors = factor @ (codes @ basis.T)[..., None] - target
        return errors.square().sum() + 3 * basis.square().sum()

    basis = start = torch.zeros(d, k).double()
    for _ in range(4):
        basis = solve_batch(factor, target, codes, 3 * torch.eye(k).double(), start=basis)
    assert loss(basis) == pytest.approx(least(loss, start), rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_atoms_and_their_gradient_are_right(seed):
    draw = normal(seed)
    factor, target, codes, start = draw(8, 5, 3), 5 * draw(8, 5, 1), draw(8, 2), draw(3, 2) / 9

    def loss(atoms):
        return (factor @ (codes @ atoms.T)[..., None] - target).square().sum() / 2

    assert torch.allclose(
        atoms_gradient(factor, target, codes, start), torch.func.grad(loss)(start)
    )
    best = least(loss, start, lambda atoms: 1 - (atoms**2).sum(0))
    assert loss(fit_atoms(factor, target, codes, start, 500)) == pytest.approx(best, rel=1e-6)


@given(seeds)
def test_the_metric_gradient_matches_autograd(seed):
    draw = normal(seed)
    x, y, root, n = draw(6, 3), draw(6, 1), draw(3, 3), torch.tensor(6.0)

    def slopes(metric):
        return torch.linalg.solve(x.T @ x / n + metric.inverse(), x.T @ y / n)

    metric = root @ root.T + torch.eye(3)
    gradient = torch.func.grad(lambda each: (x @ slopes(each) - y).square().mean())(metric)
    assert torch.allclose(metric_slopes(metric, x, y, n), slopes(metric))
    assert torch.allclose(metric_gradient(metric, x, y, n), (gradient + gradient.T) / 2)


@pytest.mark.parametrize("trace", [0.5, 3.0, 50.0])
def test_the_projection_on_the_metrics_matches_scipy(trace):
    draw = normal(1)
    matrix = draw(3, 3)
    matrix = matrix + matrix.T + torch.eye(3)
    best = least(
        lambda root: (root @ root.T - matrix).square().sum(),
        draw(3, 3) / 9,
        lambda root: trace - (root**2).sum(),
    )
    assert (project_trace(matrix, trace) - matrix).square().sum() == pytest.approx(best, abs=1e-6)


def test_the_centre_minimises_the_bound_as_the_paper_writes_it():
    draw, n_tasks, m, p, penalty = normal(2), 7, 5, 3, torch.tensor(2.0).double()
    x = draw(n_tasks, m, p)
    y = x @ (1 + draw(n_tasks, p, 1) / 3)
    found = fit_centre(Rotated.of(x, y, torch.full((n_tasks,), m).double()), penalty)
    inverse = (x.mT @ x + penalty * torch.eye(p)).inverse()
    carry, own = penalty * inverse, inverse @ x.mT @ y

    def bound(point):
        centre, mean_variance, variance = point[:p, None], point[p].exp(), found.variance
        weights = carry @ centre + own
        scatter = mean_variance * (x @ carry).square().sum() + variance * x.square().sum()
        risk = ((x @ weights - y).square().sum() + scatter) / (n_tasks * m)
        moved = (weights - centre).square().sum() + mean_variance * (
            carry - torch.eye(p)
        ).square().sum()
        ratio = mean_variance / HYPERPRIOR
        outer = (centre.square().sum() / HYPERPRIOR + p * (ratio - 1 - ratio.log())) / 2
        return risk + outer / n_tasks**0.5 + (outer + moved / (2 * variance)) / (n_tasks * m**0.5)

    assert bound(torch.cat([found.mean, found.mean_variance.log()[None]])) == pytest.approx(
        found.bound
    )
    assert least(bound, torch.zeros(p + 1).double()) == pytest.approx(found.bound)


def test_settled_expansions_reach_the_logistic_minimum():
    draw = normal(3)
    xs = [draw(n, 3) for n in (5, 70)]
    ys = [(x[:, :1] + draw(len(x), 1) > 0).double() for x in xs]
    rows = [torch.cat([y**0, x, y], 1) for x, y in zip(xs, ys, strict=True)]
    moments = Moments.of(torch.cat(xs), None)
    tasks = [Summary(each[0, 1:] * 0, each, torch.tensor(len(each))) for each in rows]
    weights = settle(
        LogLosses.of(tasks, moments),
        lambda near: near.with_intercept(ridge_slopes(near.factor, near.target, 0.5)),
        None,
        tolerance=1e-12,
        max_steps=50,
    )
    for x, y, found in zip(xs, ys, weights, strict=True):

        def loss(w, x=x, y=y):
            misfit = binary_cross_entropy_with_logits(moments.design(x) @ w, y, reduction="sum")
            return misfit + (0.5 * w[1:].square().sum() + w[0, 0] ** 2 / INTERCEPT_VARIANCE) / 2

        assert loss(found) == pytest.approx(least(loss, found * 0), rel=1e-7)


@given(seeds, st.integers(2, 6), st.sampled_from([0.0, 0.5, 1.0]), st.booleans())
def test_fixed_share_keeps_its_bound_against_an_adversary(seed, count, share, hostile):
    draw = normal(seed)
    hedge, own, totals = FixedShare.even(count, draw(1)), 0.0, 0.0
    for t in range(60):
        weights = hedge.log_weights.exp()
        losses = (weights == weights.max()).double() if hostile and t else draw(count).sigmoid()
        own, totals = own + weights @ losses, totals + losses
        hedge = hedge.after(losses, share / (t + 2))
        assert own - totals.min() <= hedge.bound()
    assert hedge.bound() < 40
