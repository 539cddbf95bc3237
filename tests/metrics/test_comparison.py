import numpy as np
import pytest
from scipy import stats

from torch_lifelong.metrics.comparison import Curves, mean_estimate, saving, saving_estimates

STEPS = np.arange(1, 21)


def curves(speed, size=10, noise=0.0, seed=0):
    quality = speed * STEPS + noise * np.random.default_rng(seed).normal(size=(30, 20))
    return Curves(quality, np.tile(size * STEPS, (30, 1)))


def test_twice_as_quick_saves_half_the_tasks_but_no_rows_if_its_tasks_are_twice_as_big():
    assert saving(STEPS, curves(2, size=20), curves(1), 2) == pytest.approx((0.5, 0))


def test_a_level_never_reached_costs_the_whole_pool():
    assert saving(STEPS, curves(0), curves(1), 8)[0] == pytest.approx(1 - (20 / 9 + 20 / 10) / 2)


def test_the_interval_tells_a_real_saving_from_noise():
    real, none = (
        saving_estimates(STEPS, curves(s, noise=2), curves(1, noise=2, seed=1), 2)[0]
        for s in (2, 1)
    )
    assert 0 < real.low < 0.5 < real.high
    assert none.low < 0 < none.high


def test_the_paired_interval_is_students():
    values = np.random.default_rng(0).normal(size=7)
    assert mean_estimate(values)[1:] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert mean_estimate(values[:1]).plain()["low"] is None
