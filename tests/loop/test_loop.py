import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from torch_lifelong.curricula import Curriculum
from torch_lifelong.learners import Hierarchical, Pooled
from torch_lifelong.loop import (
    AtomicCheckpointIO,
    CurriculumCallback,
    LifelongModule,
    Scoring,
    TaskCheckpoint,
)
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught
from torch_lifelong.utils.files import replacing

TASKS = related_tasks("regression")


def fit(learner, *callbacks, resume=None, **options):
    trainer = Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(each, TaskCheckpoint) for each in callbacks),
        **options,
    )
    trainer.fit(LifelongModule(learner, TASKS), ckpt_path=resume)
    return learner


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_the_loop_is_a_plain_loop_over_learn(precision):
    looped = fit(Hierarchical(), CurriculumCallback(), precision=precision)
    expect_same(saved(looped), saved(taught(Hierarchical(), TASKS)), "the loop differs")


def test_the_gradient_scaler_of_half_precision_is_left_asleep():
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    learner = fit(Hierarchical(), CurriculumCallback(), plugins=[scaled])
    expect_same(saved(learner), saved(fit(Hierarchical(), CurriculumCallback())), "the state")


def test_a_curriculum_sees_every_earlier_update():
    seen = []

    class Backwards(Curriculum):
        def choose(self, learner, pool):
            seen.append(len(learner.names))
            return max(pool)

    assert fit(Hierarchical(), CurriculumCallback(Backwards())).names == [
        t.name for t in TASKS[::-1]
    ]
    assert seen == list(range(len(TASKS)))


@pytest.mark.parametrize("stop", [1, 5, 6])
def test_a_run_resumes_from_any_task(stop, tmp_path):
    def run(**options):
        scoring = Scoring(TASKS, {"pooled": Pooled()}, matrix=True)
        saver = TaskCheckpoint(tmp_path / "c.ckpt", every=1)
        callbacks = (saver, CurriculumCallback(), scoring)
        learner = fit(Hierarchical(), *callbacks, plugins=[AtomicCheckpointIO()], **options)
        return saved(learner), scoring.board

    state, board = run()
    run(max_steps=stop)
    resumed_state, resumed_board = run(resume=tmp_path / "c.ckpt")
    expect_same(state, resumed_state, "the resumed run differs")
    assert (board.arrival, board.matrix) == (resumed_board.arrival, resumed_board.matrix)
    assert board.matrix[-1] == list(board.final["learner"].values())


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")

    def write():
        with replacing(tmp_path / "file") as file:
            file.write(b"half")
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        write()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
