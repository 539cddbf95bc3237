import json

import numpy as np
import pytest

from torch_lifelong.studies.rates import slopes, toy_errors


def test_slopes_are_those_of_a_power_law():
    counts, sizes = [2, 8, 32], [1, 10]
    errors = 3 * np.outer(np.power(sizes, 0.25), np.power(counts, -0.5))
    assert slopes(errors, counts, sizes) == pytest.approx({"T": -0.5, "n": 0.25})


@pytest.mark.slow
@pytest.mark.parametrize("model", ["row_noise", "task_noise"])
@pytest.mark.parametrize("n_rows", [1, 4, 256])
def test_the_shared_mean_is_as_good_as_the_plain_average(model, n_rows):
    """That average has the theory's rate exactly, and the same draws make the test sharp."""
    counts, ours, plain = [2, 4, 8, 32], [], []
    for run in range(6):
        ours.append(toy_errors(model, counts, n_rows, run))
        size = n_rows if model == "row_noise" else 1
        noise = np.random.default_rng([run]).normal(size=1 + 32 * size)[1:]
        plain.append([noise[: count * size].mean() ** 2 for count in counts])
    np.testing.assert_allclose(np.mean(ours, 0) ** 0.5, np.mean(plain, 0) ** 0.5, rtol=0.35)


@pytest.mark.slow
def test_the_experiment_reports_its_slopes(command, tmp_path):
    sizes = "study.tasks=[2,4] study.rows=[8,16] study.toy_repeats=2 study.repeats=1"
    command("train", "experiment=rates data.n_tasks=3", sizes, "out=a")
    found = json.loads((tmp_path / "a/summary.json").read_text())["slopes"]
    assert set(found["row_noise"]) == set(found["task_noise"]) == {"T", "n"}
    assert found["dictionary"]["isolated"]["n"] < 0
