"""Paired differences and task savings over seeds, with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 1000


class Estimate(NamedTuple):
    """A figure and its interval, whose ends are NaN with fewer than two seeds or tasks."""

    value: float
    low: float
    high: float

    def plain(self) -> dict[str, float | None]:
        """Return the fields for JSON, with ``None`` for NaN."""
        return {key: None if math.isnan(value) else value for key, value in self._asdict().items()}


def mean_estimate(values: np.ndarray, level: float = 0.95) -> Estimate:
    """Estimate the mean of ``(seeds,)``, such as paired differences, by Student's t."""
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return Estimate(mean, math.nan, math.nan)
    half = float(stats.t.ppf((1 + level) / 2, count - 1) * values.std(ddof=1) / math.sqrt(count))
    return Estimate(mean, mean - half, mean + half)


class Curves(NamedTuple):
    """One curriculum's transfer curves, at the same steps for every seed."""

    quality: np.ndarray  # (seeds, steps); higher is better
    rows: np.ndarray  # (seeds, steps), learned so far


def saving(
    steps: np.ndarray, selector: Curves, random: Curves, warm_up: int, last: int | None = None
) -> tuple[float, float]:
    """Return the shares of tasks and of rows that a selector saves on random order.

    For each number of tasks ``t`` past the warm-up and up to ``last``, or half the pool, ``t'`` is
    where the selector's mean curve first reaches random order's level at ``t``, or the pool's size
    if it never does. The saving is the mean of ``1 - t'/t``.
    """
    times = np.arange(warm_up + 1, max(last or steps[-1] // 2, warm_up + 1) + 1)
    levels, curve = np.interp(times, steps, random.quality.mean(0)), selector.quality.mean(0)
    reached = curve >= levels[:, None]
    after = reached.argmax(1)
    before = np.maximum(after - 1, 0)
    rise = curve[after] - curve[before]
    part = np.divide(levels - curve[before], rise, out=np.zeros_like(rise), where=rise > 0)
    crossing = steps[before] + part * (steps[after] - steps[before])
    needed = np.where(reached.any(1), crossing, steps[-1])
    rows = np.interp(needed, steps, selector.rows.mean(0))
    rows /= np.interp(times, steps, random.rows.mean(0))
    return float(1 - (needed / times).mean()), float(1 - rows.mean())


def saving_estimates(
    steps: np.ndarray, selector: Curves, random: Curves, warm_up: int, last: int | None = None
) -> list[Estimate]:
    """Return both savings, with intervals from resampling the seeds in pairs."""
    count = len(random.quality)
    resampled = []
    for seeds in np.random.default_rng(0).integers(count, size=(RESAMPLES, count)):
        ours, theirs = (
            Curves(curves.quality[seeds], curves.rows[seeds]) for curves in (selector, random)
        )
        resampled.append(saving(steps, ours, theirs, warm_up, last))
    ends = np.quantile(resampled, [0.025, 0.975], axis=0) if count > 1 else np.full((2, 2), np.nan)
    values = saving(steps, selector, random, warm_up, last)
    return [Estimate(value, *map(float, end)) for value, end in zip(values, ends.T, strict=True)]
