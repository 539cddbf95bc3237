"""Scoring 1,000 coded candidates at (d, k) = (28, 10), against a dense log-determinant each."""

import numpy as np
import torch

from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong.numerics.information import basis_gain


def row(n_rows: int) -> list[object]:
    """Time both in turns, each from the same system, factors and codes."""
    random, d, k = np.random.default_rng(0), 28, 10
    root = random.normal(size=(d * k, 2 * d * k))
    system, factors, codes = (
        root @ root.T,
        random.normal(size=(1000, n_rows, d)),
        random.normal(size=(1000, k)),
    )

    def batched() -> np.ndarray:
        covariance = torch.cholesky_inverse(
            torch.linalg.cholesky(torch.from_numpy(system))
        ).contiguous()
        return basis_gain(
            covariance, torch.from_numpy(factors), torch.from_numpy(codes)[:, None]
        ).numpy()

    def dense() -> np.ndarray:
        terms = (np.kron(np.outer(s, s), r.T @ r) for r, s in zip(factors, codes, strict=True))
        return np.array([np.linalg.slogdet(system + term)[1] for term in terms])

    assert np.allclose(batched(), (dense() - np.linalg.slogdet(system)[1]) / 2)
    fast, slow = np.array([(seconds(batched), seconds(dense)) for _ in range(5)]).T
    return [
        n_rows,
        f"{np.median(fast) * 1e3:.0f}",
        f"{np.median(slow) * 1e3:,.0f}",
        spread(slow / fast, 0),
    ]


def main() -> None:
    """Print the table."""
    print_table(
        ["rows in a summary", "batched, ms", "dense, ms", "times faster"], map(row, (10, 28))
    )
