import pytest

from scripts.benchmarks.protocol import COLUMNS, configured, quality
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

TARGETS = dict(zip(COLUMNS, [0.772, 0.757, 9.95, 10.07], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("column", COLUMNS)
def test_the_learners_reach_their_published_figures(column, real_data):
    sign = 1 if "Landmine" in column else -1
    linear, ella, alone = (quality(make, column).mean() for make in (Hierarchical, ELLA, Isolated))
    assert sign * linear >= sign * TARGETS[column]
    assert sign * ella > sign * alone


@pytest.mark.slow
@pytest.mark.parametrize(("column", "sign"), [("scarce Landmine", 1), ("Schools RMSE", -1)])
def test_auto_is_as_good_as_hierarchical_on_linear_tasks(column, sign, real_data):
    ours, linear = (quality(make, column, [0]).mean() for make in (Auto, Hierarchical))
    assert sign * (ours / linear - 1) > -0.005


@pytest.mark.slow
@pytest.mark.parametrize(("column", "sign"), [("scarce Landmine", 1), ("scarce Schools", -1)])
def test_ewa_ll_beats_each_task_alone(column, sign, real_data):
    shared, alone = (
        quality(make, column, [0, 1]) for make in (configured("learner=ewa_ll"), Isolated)
    )
    assert sign * shared.mean() > sign * alone.mean()
