"""Kernels for sparse codes and their basis."""

import numpy as np

from torch_lifelong.numerics.kernels.jit import kernel


@kernel
def descend(grams: np.ndarray, linear: np.ndarray, penalty: float, codes: np.ndarray) -> bool:
    """Solve the lassos ``linear`` ``(b, m, k)`` by coordinate descent; say if all converged."""
    k = linear.shape[2]
    for task, column in np.ndindex(linear.shape[0], linear.shape[1]):
        gram, code, slack = grams[task], codes[task, column], linear[task, column].copy()
        for _ in range(2000):
            moved = size = 0.0
            for i in range(k):
                if gram[i, i] > 0:
                    pull = slack[i] + gram[i, i] * code[i]
                    step = np.sign(pull) * max(abs(pull) - penalty, 0.0) / gram[i, i] - code[i]
                    code[i] += step
                    for j in range(k):
                        slack[j] -= step * gram[i, j]
                    moved += gram[i, i] * step * step
                    size += gram[i, i] * code[i] * code[i]
            if moved <= 1e-22 * size:
                break
        else:
            return False
    return True


@kernel
def apply_blocks(blocks: np.ndarray, codes: np.ndarray, basis: np.ndarray, out: np.ndarray) -> None:
    """Add ``sum s s' basis R' R`` to ``out``, reading each row of ``R`` from memory once.

    ``blocks`` is ``(b, r, d)`` with ``r`` a multiple of 4, ``codes`` is ``(b, columns, k)``,
    and ``basis`` and ``out`` are ``(k, d)``.
    """
    k, d = basis.shape
    slopes, pull = np.empty(d), np.empty(d)
    end = 0
    while end < len(blocks):
        block = end
        while end < len(blocks) and np.array_equal(codes[end], codes[block]):
            end += 1
        end = max(end, block + 1)
        rows = blocks[block:end].reshape(-1, d)  # one task's
        for column in range(codes.shape[1]):
            code = codes[block, column]
            slopes[:] = 0
            pull[:] = 0
            for i in range(k):
                weight = code[i]
                if weight != 0:
                    for j in range(d):
                        slopes[j] += weight * basis[i, j]
            for row in range(0, len(rows), 4):
                r0, r1, r2, r3 = rows[row], rows[row + 1], rows[row + 2], rows[row + 3]
                a = b = c = e = 0.0
                for j in range(d):
                    a += r0[j] * slopes[j]
                    b += r1[j] * slopes[j]
                    c += r2[j] * slopes[j]
                    e += r3[j] * slopes[j]
                for j in range(d):
                    pull[j] += a * r0[j] + b * r1[j] + c * r2[j] + e * r3[j]
            for i in range(k):
                weight = code[i]
                if weight != 0:
                    for j in range(d):
                        out[i, j] += weight * pull[j]
