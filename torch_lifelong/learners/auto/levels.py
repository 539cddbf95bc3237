"""Random effects that are crossed with the tasks: of levels, and of the parts of a task's name.

They are fitted by backfitting, on the scale of the target's link, at a cost linear in the rows.
"""

from typing import NamedTuple

import numpy as np
import scipy

SWEEPS = 10  # The rounds of fitting each factor's effects to what the others leave.
FOLDS = 10
RATIOS = (1e-6, 1e6)  # The bounds on the noise variance over that of a factor's effects.
RIDGE = 3.0  # The penalty on a standardised feature's slope, in rows.
MOST_STEP = 1.5  # A sweep moves the point about which a link is linearised by at most this.
LEAST_SKEW = 0.5  # The logarithm is tried for a target that is more skewed than this.
POPULARITY_EVIDENCE = 4.0  # The squared t-value below which a level's frequency is ignored.
PART_EVIDENCE = 3.0  # Twice the log-likelihood that a part must gain on left-out tasks.
# Among this many tasks, one hardly moves its level's effect. Leaving it out would then do harm, as
# the members could tell the level from the effect, and the task's targets from the difference.
MANY_TASKS = 8
NOISE_ROWS = 10  # The weight, in rows, of the prior that a task is as noisy as the others.
TINY = 1e-300


class Pool(NamedTuple):
    """All kept rows. Tasks and levels are numbered from 0, with none left out."""

    y: np.ndarray
    weights: np.ndarray
    exposure: np.ndarray
    features: np.ndarray  # (n, k) standardised, after a first column of ones
    tasks: np.ndarray
    groups: list[np.ndarray]  # each row's level, for each category
    parts: list[np.ndarray]  # each task's level, for each part of its name


class Factor:
    """The effects of some levels. ``ratio`` is the noise variance over their prior variance."""

    def __init__(self, levels: np.ndarray, ratio: float) -> None:
        self.levels, self.ratio, self.counts = levels, ratio, np.bincount(levels)
        self.prior, self.deviations, self.totals = np.zeros((3, len(self.counts)))
        self.values, self.weights = np.zeros((2, len(levels)))
        self.popularity = 0.0  # the rise of the prior mean with the log of a level's count

    @property
    def fitted(self) -> np.ndarray:
        """The effect of each observation's level."""
        return (self.prior + self.deviations)[self.levels]

    @property
    def shares(self) -> np.ndarray:
        """How far each level's effect follows its own observations, from 0 to 1."""
        return self.totals / (self.totals + self.ratio)

    def fit(self, values: np.ndarray, weights: np.ndarray, noise: float | None = None) -> None:
        """Fit the effects. Given the ``noise`` variance, their mean may follow their counts."""
        self.totals, self.weights = np.bincount(self.levels, weights).astype(float), weights
        if noise is not None:
            precisions, logs = self.shares * self.ratio + TINY, np.log(self.counts)
            logs -= np.average(logs, weights=precisions)
            moment = (np.bincount(self.levels, weights * values) * (1 - self.shares)) @ logs
            spread = precisions @ logs**2 + 1e-9
            trust = 1 - POPULARITY_EVIDENCE * noise * spread / (moment**2 + 1e-100)
            self.popularity = max(trust, 0) * moment / spread
            self.prior = self.popularity * logs
        self.values = values - self.prior[self.levels]
        sums = np.bincount(self.levels, weights * self.values)
        self.deviations = sums / (self.totals + self.ratio)

    def adapt(self, noise: float, freedom: float) -> None:
        """Take MacKay's step for the ratio, given the effects' degrees of freedom."""
        squares = self.deviations @ self.deviations + 1e-100
        self.ratio = float(np.clip(noise * freedom / squares, *RATIOS))

    def without(self, cells: np.ndarray) -> np.ndarray:
        """Return each observation's deviation as fitted without its cell, a part of its level."""
        sums = (self.deviations * (self.totals + self.ratio))[self.levels]
        sums -= np.bincount(cells, self.weights * self.values)[cells]
        totals = self.totals[self.levels] - np.bincount(cells, self.weights)[cells]
        return sums / (totals.clip(0) + self.ratio)


class Crossed:
    """A mixed model with slopes, and with effects of the tasks, their parts and the categories.

    Attributes:
        evidence: The log marginal likelihood of a regression target, roughly.
    """

    def __init__(self, pool: Pool, kind: str) -> None:
        self.pool, n = pool, len(pool.y)
        link = _Link(pool, kind)
        values, weights = link.working()
        self.tasks = tasks = Factor(pool.tasks, weights.mean())
        self.groups = [Factor(levels, weights.mean()) for levels in pool.groups]
        self.parts = [Factor(levels, weights.mean()) for levels in pool.parts]
        factors = [tasks, *self.parts, *self.groups]
        by_task, noise = scipy.sparse.csr_array((np.ones(n), (pool.tasks, np.arange(n)))), np.inf
        for sweep in range(SWEEPS):
            if sweep == 0 or link.is_curved:
                weighted = pool.features * weights[:, None]
                gram, task_sums = weighted.T @ pool.features, by_task @ weighted
                gram += np.diag([1e-9, *[RIDGE] * (len(gram) - 1)]) * weights.mean()
            # The slopes and the parts are fitted with the tasks' own effects integrated out.
            # Otherwise whatever is constant within tasks would take many sweeps to settle.
            totals = task_sums[:, 0]
            shrunk = task_sums / (totals + tasks.ratio)[:, None]
            rest = values - sum(group.fitted for group in self.groups) - self._of_parts()
            moments = weighted.T @ rest - shrunk.T @ (by_task @ (weights * rest))
            rest -= pool.features @ np.linalg.solve(gram - shrunk.T @ task_sums, moments)
            rest += self._of_parts()
            means = by_task @ (weights * rest) / (totals + TINY)
            precisions, leverage = shrunk[:, 0] * tasks.ratio, np.zeros_like(totals)
            for part in self.parts:
                others = sum(other.fitted for other in self.parts if other is not part)
                part.fit(means - others, precisions)
                leverage += precisions / (part.totals + part.ratio)[part.levels]
            rest -= self._of_parts()
            tasks.fit(rest, weights)
            rest -= tasks.fitted
            for group in self.groups:
                rest += group.fitted
                group.fit(rest, weights, min(noise, 1e100))
                rest -= group.fitted
            self.errors, self.weights = rest, weights
            squares = weights @ rest**2 + sum(
                f.ratio * f.deviations @ f.deviations for f in factors
            )
            noise = 1.0 if kind == "binary" else max(squares / n, 1e-12 * weights.mean())
            if sweep < SWEEPS - 1:
                tasks.adapt(noise, tasks.shares @ (1 - leverage).clip(0.05))
                for factor in factors[1:]:
                    factor.adapt(noise, factor.shares.sum())
                values, weights = link.working(values - rest)
        complexity = sum(np.log1p(factor.totals / factor.ratio).sum() for factor in factors)
        self.evidence = -(n * np.log(noise) + complexity) / 2

    def _of_parts(self) -> np.ndarray | float:
        return np.sum([p.fitted for p in self.parts], 0)[self.pool.tasks] if self.parts else 0.0

    def level_effects(self) -> tuple[list[np.ndarray], list[np.ndarray], float]:
        """Return the effects of each category's levels, and those of its rows out of fold.

        A new level's effect is 0. Also return the ratio of the errors out of fold to the others.
        """
        folds = np.random.default_rng(1).permutation(len(self.errors)) % FOLDS
        by_level, by_row, errors = [], [], self.errors.copy()
        for group in self.groups:
            deviations = group.without(group.levels * FOLDS + folds)
            errors += group.deviations[group.levels] - deviations
            # A count includes the row that is predicted.
            by_level.append(group.deviations + group.popularity * np.log1p(group.counts))
            by_row.append(deviations + group.popularity * np.log(group.counts)[group.levels])
        ratio = (self.weights @ errors**2 + TINY) / (self.weights @ self.errors**2 + TINY)
        return by_level, by_row, ratio**0.5


def task_effects(part: Factor) -> np.ndarray | None:
    """Return the effect that other tasks give each task's level; ``None`` if that does not help."""
    left_out = part.without(np.arange(len(part.levels)))
    before, after = (part.weights @ e**2 + 1e-20 for e in (part.values, part.values - left_out))
    if len(left_out) * np.log(before / after) < PART_EVIDENCE:
        return None
    return np.where(part.counts[part.levels] < MANY_TASKS, left_out, part.fitted)


def crossed(pool: Pool, kind: str) -> Crossed:
    """Fit the effects. Those on a regression target are factors, if that fits it better."""
    if kind != "regression":
        return Crossed(pool, kind)
    y, plain = pool.y, _standardised(pool.y)
    fits = [(Crossed(pool._replace(y=plain), kind), -len(y) * np.log(y.std() + TINY))]
    if y.min() >= 0 and np.mean(plain**3) > LEAST_SKEW:
        logs = np.log(y + (y.min() == 0) * np.median(y[y > 0]) / 4)
        jacobian = -logs.sum() - len(y) * np.log(logs.std() + TINY)
        fits.append((Crossed(pool._replace(y=_standardised(logs)), kind), jacobian))
    best = max(fits, key=lambda pair: pair[0].evidence + pair[1])[0]
    if not (pool.groups and pool.tasks.any()):
        return best
    # A noisy task, such as an erratic rater, says less of each level.
    squares = pool.weights * best.errors**2 + 1e-12
    sums = np.bincount(pool.tasks, squares) + NOISE_ROWS * squares.mean()
    weights = pool.weights * ((best.tasks.counts + NOISE_ROWS) / sums)[pool.tasks]
    return Crossed(best.pool._replace(weights=weights / weights.mean()), kind)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + TINY)


class _Link:
    """Turns counts and labels into weighted values on the scale of their link."""

    def __init__(self, pool: Pool, kind: str) -> None:
        self.pool, self.kind, self.is_curved = pool, kind, kind != "regression"
        self.scores = pool.y
        if kind == "binary":
            self.scores = np.full_like(
                pool.y, scipy.special.logit((pool.y.sum() + 0.5) / (len(pool.y) + 1))
            )
        elif kind == "count":
            rate = (pool.y.sum() + 0.5) / pool.exposure.sum()
            self.scores = np.log(pool.y / pool.exposure + rate) - np.log(2)

    def working(self, scores: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and weights of a Newton step, from near the latest scores."""
        y, weights, exposure = self.pool[:3]
        if not self.is_curved:
            return y, weights
        if scores is not None:
            self.scores = self.scores + (scores - self.scores).clip(-MOST_STEP, MOST_STEP)
        if self.kind == "binary":
            means = scipy.special.expit(self.scores).clip(1e-6, 1 - 1e-6)
            variances = means * (1 - means)
            return self.scores + (y - means) / variances, weights * variances
        means = np.exp(self.scores) * exposure
        # The variance is mean + excess * mean ** 2.
        excess = max(np.sum(((y - means) ** 2 - y) / (1 + means) ** 2), 0)
        excess /= np.sum((means / (1 + means)) ** 2) + TINY
        return self.scores + y / means - 1, weights * means / (1 + excess * means)
