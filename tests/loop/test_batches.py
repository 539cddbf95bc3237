import pandas as pd
import pytest
from lightning.pytorch import Callback, Trainer

from tests.support.tables import chain
from torch_lifelong.curricula import InfoMax, Random
from torch_lifelong.learners import Auto, Hierarchical, Isolated, Pooled
from torch_lifelong.loop import CurriculumCallback, LifelongModule, Scoring, TaskCheckpoint
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved

TASKS = related_tasks("regression", 40, 30)
TRAINS, TESTS = [task[:15] for task in TASKS], [task[15:] for task in TASKS]


class Sizes(Callback):
    def __init__(self):
        self.found = []

    def on_train_batch_end(self, trainer, module, *_):
        self.found.append(module.n_stepped)


def fit(learner, batch_tasks, *callbacks, tasks=TRAINS, resume=None, **options):
    saves = any(isinstance(each, TaskCheckpoint) for each in callbacks)
    quiet = {"logger": False, "enable_checkpointing": saves, "enable_progress_bar": False}
    module, sizes = LifelongModule(learner, tasks, batch_tasks=batch_tasks), Sizes()
    trainer = Trainer(
        max_epochs=1, accelerator="cpu", callbacks=[sizes, *callbacks], **quiet, **options
    )
    trainer.fit(module, ckpt_path=resume)
    return module, sizes.found


@pytest.mark.slow
@pytest.mark.parametrize("make", [Hierarchical, Auto])
def test_each_task_of_a_step_is_scored_on_arrival_beside_the_baselines(make):
    boards = []
    for size in (1, 8):
        scoring = Scoring(TESTS, {"isolated": Isolated(), "pooled": Pooled()})
        assert fit(make(), size, scoring)[1] == [size] * (40 // size)
        boards.append(scoring.board)
    single, batched = boards
    assert batched.rows == single.rows
    assert batched.arrival["isolated"] == pytest.approx(single.arrival["isolated"])
    for scores in ("arrival", "final"):
        found, expected = (pd.Series(getattr(each, scores)["learner"]) for each in boards[::-1])
        assert found.mean() == pytest.approx(expected.mean(), rel=0.05)


def test_a_batch_keeps_to_the_order_and_the_budget():
    orders = [
        fit(Isolated(), size, CurriculumCallback(Random(3), max_rows=15 * 19))[0].order
        for size in (1, 8)
    ]
    assert orders[0] == orders[1]
    assert len(orders[0]) == 19
    assert fit(Hierarchical(), 8, CurriculumCallback(InfoMax(), max_tasks=4))[1] == [1] * 4


def test_batches_grow_after_the_first_tasks(monkeypatch):
    monkeypatch.setattr("torch_lifelong.loop.module.SINGLE_TASKS", 24)
    assert fit(Isolated(), None)[1] == [1] * 24 + [3, 3, 3, 4, 3]


def test_a_batched_run_resumes_exactly(tmp_path):
    path = tmp_path / "checkpoint"
    fit(Hierarchical(), 7, TaskCheckpoint(path, every=10), max_steps=2)
    resumed, sizes = fit(Hierarchical(), 7, TaskCheckpoint(path), resume=path)
    assert sizes == [7, 7, 7, 5]
    expect_same(saved(resumed.learner), saved(fit(Hierarchical(), 7)[0].learner), "they differ")


@pytest.mark.slow
def test_no_row_is_predicted_after_its_label_in_batches_of_arrivals(command):
    table, found = chain(20, 6), []
    for name, rows in {
        "a": table,
        "b": table.assign(sold=table.sold + 9 * (table.index >= 90)),
    }.items():
        rows.to_csv(f"{name}.csv", index=False)
        settings = "data.order=rows data.batch=30 data.test_fraction=0 batch_tasks=50"
        command(
            "train",
            f"data.path={name}.csv data.task=shop data.target=sold learner=hierarchical out={name}",
            settings,
        )
        found.append(pd.read_csv(f"{name}/online.csv").prediction)
    assert found[0][30:].notna().all()
    pd.testing.assert_series_equal(*found)
