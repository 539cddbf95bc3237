import numpy as np
import pandas as pd
import pytest

from torch_lifelong import Model, runs
from torch_lifelong.learners.auto import schedule


@pytest.mark.slow
def test_a_run_skips_late_quick_refits_and_ends_with_the_same_model(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"task": np.arange(400) // 10, "a": random.normal(size=400)})
    table["y"] = table["a"] + table["task"] % 3 + 0.3 * random.normal(size=400)
    refitted, refits = schedule.Schedule.refitted, []

    def note(self, *, final):
        refits.append((self.n_rows, final))
        refitted(self, final=final)

    monkeypatch.setattr(schedule.Schedule, "refitted", note)
    monkeypatch.setattr(schedule, "ENOUGH_ROWS", 50)
    plain, watched = Model(), Model()
    score = runs.train(plain, table, out=tmp_path / "a", baselines=False).score
    quick = [(8, False), (16, False), (32, False), (64, False)]
    full = [(320, True), (400, True)]
    assert refits == quick + full
    assert plain.learner.schedule.n_at_end is None

    refits.clear()
    assert (
        runs.train(watched, table, out=tmp_path / "b", baselines=False, matrix=True).score == score
    )
    assert refits == [*quick, (128, False), (256, False), *full]
    pd.testing.assert_frame_equal(plain.predict(table), watched.predict(table))
