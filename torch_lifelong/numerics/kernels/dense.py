"""A kernel for small dense systems, on which a call of LAPACK mostly copies."""

import math

import numpy as np

from torch_lifelong.numerics.kernels.jit import kernel


@kernel
def solve_basis(
    matrix: np.ndarray, scale: np.ndarray, penalty: np.ndarray, target: np.ndarray, out: np.ndarray
) -> bool:
    """Do the work of ``basis.solve_directly`` for ``out`` ``(k, d)``; say if the system factored.

    The target is one more row below the system, where factoring it substitutes forward.
    """
    k, d = out.shape
    n = k * d
    lower = np.zeros((n + 4, n))
    for a in range(k):
        for i in range(d):
            row = lower[a * d + i]
            for b in range(a + 1):
                source, place = matrix[a, i, b], row[b * d : (b + 1) * d]
                for j in range(d):
                    place[j] = source[j] * scale[i] * scale[j]
                place[i] += penalty[a, b]
            row[a * d + i] *= 1 + 1e-13  # as in `linalg.cholesky`
            lower[n, a * d + i] = target[i, a]

    inverses = np.empty(n)
    for top in range(0, n + 1, 4):  # four rows at once, so that each earlier row is read less
        r0, r1, r2, r3 = lower[top], lower[top + 1], lower[top + 2], lower[top + 3]
        for j in range(min(top + 4, n)):
            earlier = lower[j]
            s0 = s1 = s2 = s3 = 0.0
            for m in range(j):
                s0 += r0[m] * earlier[m]
                s1 += r1[m] * earlier[m]
                s2 += r2[m] * earlier[m]
                s3 += r3[m] * earlier[m]
            r0[j], r1[j], r2[j], r3[j] = r0[j] - s0, r1[j] - s1, r2[j] - s2, r3[j] - s3
            if j >= top:
                if not earlier[j] > 0:
                    return False
                inverses[j] = 1 / math.sqrt(earlier[j])
            by = inverses[j]
            r0[j], r1[j], r2[j], r3[j] = r0[j] * by, r1[j] * by, r2[j] * by, r3[j] * by

    solution = lower[n]
    for j in range(n - 1, -1, -1):
        value, earlier = solution[j] * inverses[j], lower[j]
        out[j // d, j % d] = value
        for m in range(j):
            solution[m] -= value * earlier[m]
    return True
