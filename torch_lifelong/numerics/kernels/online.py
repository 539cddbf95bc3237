"""Kernels for the online heads. A ``loss`` is the ``code`` of one in ``heads.losses``."""

import math

import numpy as np

from torch_lifelong.numerics.kernels.jit import kernel

SQUARED, ABSOLUTE, LOGISTIC = range(3)
Array = np.ndarray


@kernel
def _value(loss: int, score: float, y: float) -> float:
    if loss == LOGISTIC:
        return max(score, 0.0) + math.log1p(math.exp(-abs(score))) - y * score
    return (score - y) * (score - y) if loss == SQUARED else abs(score - y)


@kernel
def _slope(loss: int, score: float, y: float) -> float:
    if loss == LOGISTIC:
        return 1 / (1 + math.exp(-score)) - y
    return 2 * (score - y) if loss == SQUARED else float(np.sign(score - y))


@kernel
def _curvature(loss: int, score: float) -> float:
    if loss == LOGISTIC:
        chance = 1 / (1 + math.exp(-score))
        return chance * (1 - chance)
    return 2.0 if loss == SQUARED else 0.0


@kernel
def run_gradient(
    z: Array, y: Array, state: Array, scores: Array, loss: int, step: float, radius: float
) -> None:
    """Run online gradient on ``z`` ``(tasks, n, k)``, changing ``state`` and filling ``scores``."""
    tasks, n, k = z.shape
    for task in range(tasks):
        h = state[task]
        for i in range(n):
            row, score = z[task, i], 0.0
            for j in range(k):
                score += h[j] * row[j]
            scores[task, i] = score
            move, norm = step * _slope(loss, score, y[task, i]), 0.0
            for j in range(k):
                h[j] -= move * row[j]
                norm += h[j] * h[j]
            if norm > radius * radius:
                h *= radius / math.sqrt(norm)


@kernel
def run_second_order(
    z: Array, y: Array, state: Array, scores: Array, leverages: Array, loss: int, newton_step: float
) -> None:
    """Run the online Newton step or, if ``newton_step`` is zero, online ridge.

    ``state`` holds the weights and then the inverse curvature ``P``; ``leverages`` gets ``z'Pz``.
    """
    tasks, n, k = z.shape
    gain = np.empty(k)
    for task in range(tasks):
        h, inverse = state[task, :k], state[task, k:].reshape(k, k)
        for i in range(n):
            row, score, leverage = z[task, i], 0.0, 0.0
            for a in range(k):
                total = 0.0
                for b in range(k):
                    total += inverse[a, b] * row[b]
                gain[a] = total
                score += h[a] * row[a]
                leverage += total * row[a]
            scores[task, i], leverages[task, i] = score, leverage
            slope = _slope(loss, score, y[task, i])
            weight = slope * slope if newton_step else _curvature(loss, score)
            shrink = 1 / (1 + weight * leverage)
            for a in range(k):
                h[a] -= (newton_step if newton_step else 1.0) * slope * shrink * gain[a]
                for b in range(k):
                    inverse[a, b] -= weight * shrink * (gain[a] * gain[b])


@kernel
def replay_gradient(
    z: Array,
    means: Array,
    slopes: Array,
    y: Array,
    share: Array,
    loss: int,
    step: float,
    radius: float,
    clip: float,
) -> None:
    """Replay online gradient with the tasks along the vector lanes.

    ``z`` is ``(candidates, k, n, tasks)``; ``y`` and each row's ``share`` are ``(n, tasks)``.
    ``means`` ``(candidates, tasks)`` gains the mean losses. If ``slopes`` is shaped like ``z`` it
    gets their derivatives, by a backward pass that takes the projection for the identity.
    """
    candidates, k, n, lanes = z.shape
    backward = slopes.shape[1] > 0
    h, move = np.empty((k, lanes)), np.empty(lanes)
    scores = np.empty((n if backward else 1, lanes))
    for candidate in range(candidates):
        rows, mean = z[candidate], means[candidate]
        h[:] = 0
        for i in range(n):
            score, target, part = scores[i if backward else 0], y[i], share[i]
            score[:] = 0
            for j in range(k):
                hj, zj = h[j], rows[j, i]
                for t in range(lanes):
                    score[t] += hj[t] * zj[t]
                if backward:
                    kept = slopes[candidate, j, i]
                    for t in range(lanes):
                        kept[t] = hj[t]
            if loss == SQUARED:  # spelled out, so that it vectorises
                for t in range(lanes):
                    error = min(max(score[t], -clip), clip) - target[t]
                    mean[t] += part[t] * error * error
                    move[t] = 2 * step * (score[t] - target[t])
            else:
                for t in range(lanes):
                    mean[t] += part[t] * _value(loss, min(max(score[t], -clip), clip), target[t])
                    move[t] = step * _slope(loss, score[t], target[t])
            for j in range(k):
                hj, zj = h[j], rows[j, i]
                for t in range(lanes):
                    hj[t] -= move[t] * zj[t]
            if radius < math.inf:
                _project(h, radius)
        if backward:
            _backward(rows, slopes[candidate], scores, y, share, loss, step, clip)


@kernel
def replay_narrow(
    matrices: Array,
    means: Array,
    inputs: Array,
    y: Array,
    share: Array,
    step: float,
    clip: float,
    per_input: tuple[int, ...],
    per_feature: tuple[int, ...],
) -> None:
    """Replay unprojected gradient on the squared loss, mapping each row just before its step.

    ``matrices`` is ``(candidates, width, k)`` and ``inputs`` ``(width, n * tasks)``. The last
    two arguments count only by their lengths, which Numba compiles in, and so unrolls those loops.
    """
    width, k = len(per_input), len(per_feature)
    n, lanes = y.shape
    rows = inputs.reshape(width, n, lanes)
    for candidate in range(len(matrices)):
        matrix = matrices[candidate].copy()
        h, z, mean = np.zeros((k, lanes)), np.empty((k, lanes)), np.zeros(lanes)
        for i in range(n):
            for j in range(k):
                for t in range(lanes):
                    feature = 0.0
                    for w in range(width):
                        feature += matrix[w, j] * rows[w, i, t]
                    z[j, t] = feature
            for t in range(lanes):
                score = 0.0
                for j in range(k):
                    score += h[j, t] * z[j, t]
                error = min(max(score, -clip), clip) - y[i, t]
                mean[t] += share[i, t] * error * error
                move = 2 * step * (score - y[i, t])
                for j in range(k):
                    h[j, t] -= move * z[j, t]
        means[candidate] = mean


@kernel
def _project(h: Array, radius: float) -> None:
    for t in range(h.shape[1]):
        norm = 0.0
        for j in range(h.shape[0]):
            norm += h[j, t] * h[j, t]
        if norm > radius * radius:
            for j in range(h.shape[0]):
                h[j, t] *= radius / math.sqrt(norm)


@kernel
def _backward(
    z: Array, out: Array, scores: Array, y: Array, share: Array, loss: int, step: float, clip: float
) -> None:
    """Turn the iterates in ``out`` into the derivatives of the mean losses by ``z``."""
    k, n, lanes = z.shape
    later = np.zeros((k, lanes))  # the derivative by the next iterate
    by_score, move = np.empty(lanes), np.empty(lanes)
    for i in range(n - 1, -1, -1):
        score, target, part = scores[i], y[i], share[i]
        by_score[:] = 0
        for j in range(k):
            aj, zj = later[j], z[j, i]
            for t in range(lanes):
                by_score[t] += aj[t] * zj[t]
        for t in range(lanes):
            slope = _slope(loss, score[t], target[t])
            direct = part[t] * slope if abs(score[t]) <= clip else 0.0
            by_score[t] = direct - step * _curvature(loss, score[t]) * by_score[t]
            move[t] = step * slope
        for j in range(k):
            aj, zj, hj = later[j], z[j, i], out[j, i]
            for t in range(lanes):
                hj[t] = by_score[t] * hj[t] - move[t] * aj[t]
                aj[t] += by_score[t] * zj[t]
