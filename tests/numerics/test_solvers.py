import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_lifelong.numerics import basis
from torch_lifelong.numerics.lasso import lasso, pivot
from torch_lifelong.numerics.logistic import Memory, posterior_mode, working_response
from torch_lifelong.numerics.summary import summarise

seeds = st.integers(0, 10_000)


def normal(seed):
    random = np.random.default_rng(seed)
    return lambda *shape: torch.from_numpy(random.normal(size=shape))


@given(seeds, st.integers(1, 6), st.sampled_from([0.0, 0.1, 2.0]))
def test_lasso_is_as_good_as_the_best_of_all_sign_patterns(seed, rows, penalty):
    draw = normal(seed)
    x, y = draw(rows, 4) + 2 * draw(rows, 1), draw(rows)
    gram, linear = x.T @ x + 1e-3 * torch.eye(4), x.T @ y

    def loss(code):
        return code @ gram @ code / 2 - linear @ code + penalty * code.abs().sum()

    best = 0.0
    for signs in map(torch.tensor, itertools.product([-1.0, 0.0, 1.0], repeat=4)):
        on, code = signs != 0, torch.zeros_like(linear)
        code[on] = torch.linalg.solve(gram[on][:, on], (linear - penalty * signs.double())[on])
        best = min(best, loss(code))
    for solve in (lasso, pivot):
        assert loss(solve(gram, linear[None], penalty)[0]) <= best + 1e-8


def test_lasso_copes_with_equal_and_empty_columns():
    x = normal(0)(9, 1) * torch.tensor([1.0, 1.0, 0.0])
    code = lasso(x.T @ x, x[:, :1].T @ x * 3, 1e-6)[0]
    assert torch.allclose(x @ code, 3 * x[:, 0], atol=1e-4)


@given(seeds)
def test_every_basis_solver_matches_the_kronecker_formula(seed):
    draw, d, k = normal(seed), 7, 3
    terms = [basis.Term(draw(r, d), draw(k, c)) for r, c in [(3, 1), (25, 2), (1, 1), (20, 3)]]
    scale, target, penalty = draw(d).abs() + 0.5, draw(d, k), torch.eye(k) + 0.1 + 0 * draw(k, k)
    system = np.kron(penalty, np.eye(d))
    for factor, codes in terms:
        system += np.kron(codes @ codes.T, (factor * scale).T @ (factor * scale))
    expected = np.linalg.solve(system, target.T.flatten()).reshape(k, d).T

    matrix, stack = torch.zeros(k, d, k, d).double(), basis.FactorStack.of(terms[:1])
    for term in terms:
        matrix = basis.add_term(matrix, *term.grams())
    for term in terms[1:]:
        stack = stack.extended(term)
    assert np.allclose(basis.solve_directly(matrix, scale, penalty, target), expected)
    blocks = stack.rows[: stack.height].view(-1, basis.BLOCK, d)
    batched = partial(basis.apply_batched, blocks, stack.codes)
    for apply in (stack.apply, batched, partial(basis.apply_matrix, matrix)):
        found = basis.solve_iteratively(
            apply,
            scale,
            penalty,
            target,
            start=draw(d, k),
            spectrum=basis.Spectrum.of(terms[1].factor.T @ terms[1].factor),
            products=sum(codes @ codes.T for _, codes in terms),
            tolerance=1e-10,
        )
        assert np.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "columns"), [(30, 1), (2, 1), (30, 4), (2, 4)])
def test_the_logistic_mode_is_where_autograd_finds_no_slope(rows, columns):
    draw, p = normal(1), 8
    design, mean, root = 3 * draw(rows, p), draw(p, columns), draw(p, p).tril() + 3 * torch.eye(p)
    labels = draw(rows, max(columns, 2)).argmax(1)
    targets = torch.nn.functional.one_hot(labels, max(columns, 2))[:, -columns:].double()
    known = max(columns - 1, 1)
    memory = Memory(draw(3, p), draw(3, known))
    weights = posterior_mode(design, targets, mean, root, memory).requires_grad_()

    logits = torch.nn.functional.pad(design @ weights, (int(columns == 1), 0))
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    loss += torch.linalg.solve(root, weights - mean).square().sum() / 2
    loss += (memory.design @ weights[:, :known] - memory.response).square().sum() / 2
    assert torch.autograd.grad(loss, weights)[0].abs().max() < 1e-3


def test_a_binary_summary_has_the_gradient_and_hessian_of_its_rows():
    draw = normal(2)
    x, y, weights = draw(40, 3), (draw(40, 1) > 0).double(), draw(4)
    summary = summarise(x, *working_response((weights[0] + x @ weights[1:])[:, None], y))
    rows = summary.about(torch.zeros_like(summary.origin))

    def exact(w):
        logits = w[0] + x @ w[1:]
        return torch.nn.functional.binary_cross_entropy_with_logits(
            logits, y[:, 0], reduction="sum"
        )

    def quadratic(w):
        return (rows[:, :-1] @ w - rows[:, -1]).square().sum() / 2

    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        assert torch.allclose(derivative(quadratic, weights), derivative(exact, weights))


@pytest.mark.parametrize(("d", "k"), [(1, 1), (1, 2), (3, 1), (4, 2), (5, 3), (28, 6)])
def test_the_direct_solve_solves_the_scaled_system(d, k):
    random = np.random.default_rng(d)
    rows, codes = (torch.from_numpy(random.normal(size=(n // 2 + 1, n))) for n in (d * k, k))
    matrix, penalty = (rows.T @ rows).view(k, d, k, d), codes.T @ codes + torch.eye(k)
    scale, target = torch.from_numpy(random.random(d)), torch.from_numpy(random.random((d, k)))
    found = basis.solve_directly(matrix, scale, penalty, target)
    image = scale * basis.apply_matrix(matrix, scale * found.T) + penalty @ found.T
    torch.testing.assert_close(image.T, target)
