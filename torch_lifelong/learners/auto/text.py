"""Free text as one score: that of a ridge on the TF-IDF of its hashed tokens.

The ridge also has the features and the effects of tasks and levels, so that words get no credit for
those. All folds are solved together, by conjugate gradients, at a cost linear in the tokens.
"""

from typing import NamedTuple

import numpy as np
import scipy

from torch_lifelong.learners.auto.levels import RIDGE, Crossed

FOLDS = 5
PENALTIES = (9.0, 3.0, 1.0, 0.3, 0.1, 0.02)  # They are tried in this order, while each one gains.
PAIR_SCALES = (0.7, 0.2)  # The factors on the IDF of a pair of words that are tried.
LEAST_GAIN = 1.004  # The factor by which a penalty must raise the evidence.
LEAST_EVIDENCE = 3.0  # The t-value of the text's out-of-fold gain, below which it is noise.
MOST_TOKENS = 2**17  # The commonest tokens that get a weight. One row's own never does.
MOST_STEPS, TOLERANCE = 40, 0.003  # of conjugate gradients


class TextScores(NamedTuple):
    """The tokens that have a weight, and each row's score out of fold."""

    codes: np.ndarray
    weights: np.ndarray
    idf: np.ndarray
    held_out: np.ndarray


def text_scores(tokens: "scipy.sparse.csr_array", model: Crossed, kind: str) -> TextScores | None:
    """Fit a text's score beside a model's other terms. Return ``None`` if it adds nothing.

    Args:
        tokens: It has a row for each of the pool's, whose indices are the codes of its tokens.
        model: It gives the rows, and the penalties on the effects of tasks and levels.
        kind: That of the target.
    """
    codes, idf, present = _vocabulary(tokens)
    y, weights = model.pool.y, model.pool.weights
    if not len(codes) or len(y) < 2 * FOLDS:
        return None
    if kind == "count":
        exposure = model.pool.exposure / model.pool.exposure.mean()
        y, weights = np.log(y / exposure + 0.5), weights * exposure
    y, rows = y - y.mean(), np.arange(len(y))
    others, penalties = _other_terms(model)
    folds = np.random.default_rng(2).permutation(len(y)) % FOLDS
    # The last column leaves no rows out.
    by_fold = weights[:, None] * (folds[:, None] != np.arange(FOLDS + 1))
    start = ridges(others, y, by_fold, penalties, np.zeros((len(penalties), FOLDS + 1)))
    plain = (others @ start)[rows, folds]

    solution = np.vstack([np.zeros((len(codes), FOLDS + 1)), start])
    best, most, first = None, LEAST_EVIDENCE / 2, 0
    for pair_scale in PAIR_SCALES:
        scales = idf * np.where(codes % 2, pair_scale, 1)
        words = _unit_rows(present, scales)
        design, before = scipy.sparse.hstack([words, others], format="csr"), LEAST_EVIDENCE / 2
        for at in range(first, len(PENALTIES)):
            all_penalties = np.r_[np.full(len(codes), PENALTIES[at]), penalties]
            solution = ridges(design, y, by_fold, all_penalties, solution)
            evidence = _evidence((design @ solution)[rows, folds] - plain, y - plain, weights)
            if evidence <= before * LEAST_GAIN:
                break
            if (before := evidence) > most:
                slopes, most, first = solution[: len(codes)], evidence, at
                scores = words @ slopes
                scores += scores[:, -1].mean() - scores.mean(0)  # Each fold has its own intercept.
                best = TextScores(codes, slopes[:, -1], scales, scores[rows, folds])
    return best if most > LEAST_EVIDENCE else None


def ridges(
    design: "scipy.sparse.csr_array",
    y: np.ndarray,
    weights: np.ndarray,
    penalties: np.ndarray,
    start: np.ndarray,
) -> np.ndarray:
    """Return the slopes ``(p, k)`` of a ridge for each column of the rows' weights ``(n, k)``."""
    diagonal = (design.power(2).T @ weights[:, -1] + penalties)[:, None]
    solution, penalties = start.copy(), penalties[:, None]
    residual = design.T @ (weights * (y[:, None] - design @ start)) - penalties * start
    direction = residual / diagonal
    size = np.einsum("pk,pk->k", residual, direction)
    for _ in range(MOST_STEPS):
        if size.max() <= TOLERANCE**2 * (weights[:, -1] @ y**2):
            break
        product = design.T @ (weights * (design @ direction)) + penalties * direction
        step = size / (np.einsum("pk,pk->k", direction, product) + 1e-300)
        solution += step * direction
        residual -= step * product
        scaled = residual / diagonal
        size, before = np.einsum("pk,pk->k", residual, scaled), size
        direction = scaled + size / (before + 1e-300) * direction
    return solution


def _vocabulary(
    tokens: "scipy.sparse.csr_array",
) -> tuple[np.ndarray, np.ndarray, "scipy.sparse.csr_array"]:
    """Return the codes that get a weight, their IDF, and which of them each row has."""
    codes, columns, counts = np.unique(tokens.indices, return_inverse=True, return_counts=True)
    least = np.sort(counts)[-MOST_TOKENS - 1] if len(counts) > MOST_TOKENS else 0
    kept = np.flatnonzero(counts > max(least, 1))
    n = tokens.shape[0]
    present = scipy.sparse.csr_array((tokens.data, columns, tokens.indptr), (n, len(codes)))
    return codes[kept], 1 + np.log((1 + n) / (1 + counts[kept])), present[:, kept]


def _unit_rows(present: "scipy.sparse.csr_array", scales: np.ndarray) -> "scipy.sparse.csr_array":
    """Give each token its scale, and then each row a length of 1."""
    lengths = np.repeat(np.sqrt(present @ scales**2), np.diff(present.indptr))
    values = scales[present.indices] / lengths
    return scipy.sparse.csr_array((values, present.indices, present.indptr), present.shape)


def _other_terms(model: Crossed) -> tuple["scipy.sparse.csr_array", np.ndarray]:
    """Return the columns of the features, the tasks and the levels, and their penalties."""
    pool = model.pool
    features = pool.features[:, 1:]
    # Uncorrelated columns take fewer steps, and a rotation leaves the ridge as it is.
    rotated = features @ np.linalg.eigh(features.T @ features)[1]
    blocks = [scipy.sparse.csr_array(np.hstack([pool.features[:, :1], rotated]))]
    penalties = [np.array([1e-6, *[RIDGE] * rotated.shape[1]])]
    by_row = [(factor, factor.levels) for factor in (model.tasks, *model.groups)]
    for factor, levels in (*by_row, *((part, part.levels[pool.tasks]) for part in model.parts)):
        if len(factor.counts) > 1:
            blocks.append(
                scipy.sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
            )
            penalties.append(np.full(len(factor.counts), factor.ratio / model.weights.mean()))
    return scipy.sparse.hstack(blocks, format="csr"), np.concatenate(penalties)


def _evidence(gains: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> float:
    """Return the t-value of the slope of the errors without the text on what the text adds."""
    gains = gains - np.average(gains, weights=weights)
    spread = (weights @ gains**2) * (weights @ errors**2)
    correlation = (weights * gains) @ errors / (np.sqrt(spread) + 1e-300)
    return correlation * np.sqrt(len(errors) / max(1 - correlation**2, 1e-9))
