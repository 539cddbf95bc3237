"""What a user of Lightning expects of any module."""

from itertools import permutations

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from torch_lifelong.curricula import Random
from torch_lifelong.data.arrivals import Arrival
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Deep, FineTuning, Hierarchical, Pooled, SparseCoding
from torch_lifelong.loop import (
    BanditRegret,
    CurriculumCallback,
    LifelongModule,
    OnlinePredictions,
    Scoring,
    TaskCheckpoint,
    TransferCurve,
)
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught

WHOLE = related_tasks("regression", n_tasks=10, n_rows=24)
TRAINS, TESTS = [task[:12] for task in WHOLE], [task[12:] for task in WHOLE]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_with(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet, **options)


def rmse(learner, tests):
    errors = [learner.predict(t.name if t.name in learner else None, t.x) - t.y for t in tests]
    return np.mean([float(each.square().mean().sqrt()) for each in errors])


def batch_learner():
    return SparseCoding(n_components=2, max_rounds=3)


@pytest.mark.filterwarnings("error:.*(val_dataloader|across ranks)")
def test_a_bare_trainer_takes_one_pass_and_saves_a_fitted_learner():
    trainer, module = Trainer(accelerator="cpu"), LifelongModule(batch_learner(), TRAINS)
    trainer.fit(module)
    assert (trainer.current_epoch, trainer.global_step) == (1, len(TRAINS))
    path = trainer.checkpoint_callback.best_model_path
    loaded = LifelongModule.load_from_checkpoint(path, learner=batch_learner(), tasks=TRAINS)
    expect_same(saved(loaded.learner), saved(taught(batch_learner(), TRAINS)), "it differs")


@pytest.mark.slow
def test_the_order_of_callbacks_changes_no_score():
    tasks, found = TRAINS[:3], []
    arrivals = [Arrival([task], [np.arange(12) + 12 * i]) for i, task in enumerate(tasks)]
    for order in permutations(range(4)):
        scoring, curve = Scoring(TESTS), TransferCurve(TRAINS[-1:], TESTS)
        online = OnlinePredictions(arrivals, {})
        callbacks = (CurriculumCallback(Random()), scoring, curve, online)
        trainer = trainer_with(*(callbacks[i] for i in order), enable_checkpointing=False)
        trainer.fit(module := LifelongModule(batch_learner(), tasks))
        found.append((scoring.board, curve.points, online.table().to_csv()))
    assert all(each == found[0] for each in found)
    alone = taught(batch_learner(), [tasks[i] for i in module.order])
    assert float(trainer.callback_metrics["final/learner"]) == pytest.approx(rmse(alone, TESTS[:3]))


def test_monitors_act_on_each_new_score():
    trainer_with(scoring := Scoring(TESTS)).fit(LifelongModule(Hierarchical(), TRAINS))
    scores = list(scoring.board.arrival["learner"].values())
    stop = next(n for n in range(3, len(scores)) if np.argmin(scores[:n]) == n - 3)

    best = ModelCheckpoint(monitor="arrival/learner")
    trainer = trainer_with(EarlyStopping("arrival/learner", patience=2), best, Scoring(TESTS))
    trainer.fit(module := LifelongModule(Hierarchical(), TRAINS))
    assert len(module.order) == stop
    assert float(best.best_model_score) == min(scores[:stop])
    assert len(torch.load(best.best_model_path)["order"]) == stop - 2


def test_a_checkpoint_can_monitor_the_final_score():
    best = ModelCheckpoint(monitor="final/learner")
    trainer_with(best, Scoring(TESTS)).fit(module := LifelongModule(batch_learner(), TRAINS))
    assert float(best.best_model_score) == pytest.approx(rmse(module.learner, TESTS))


@pytest.mark.parametrize("every", [1, 2])
def test_monitors_act_on_validation(every):
    scores = [rmse(taught(Hierarchical(), TRAINS[: n * every]), TESTS) for n in range(1, 5)]
    stop = next(n for n in (3, 4) if np.argmax(scores[:n]) == n - 3)
    best = ModelCheckpoint(monitor="val_rmse", mode="max")
    stopper = EarlyStopping("val_rmse", mode="max", patience=2)
    trainer = trainer_with(stopper, best, val_check_interval=every)
    trainer.fit(module := LifelongModule(Hierarchical(), TRAINS), val_dataloaders=TESTS)
    assert len(module.order) == stop * every
    assert trainer.test(module, TESTS, ckpt_path="best") == [
        {"test_rmse": pytest.approx(scores[stop - 3])}
    ]


@pytest.mark.parametrize("make", [Hierarchical, batch_learner, lambda: Deep(epochs=1)])
def test_validation_changes_nothing_that_is_learned(make):
    trainer, expected = trainer_with(val_check_interval=2), taught(make(), TRAINS[:4])
    trainer.fit(module := LifelongModule(make(), TRAINS[:4]), val_dataloaders=TESTS)
    expect_same(saved(module.learner), saved(expected), "it differs")
    assert float(trainer.callback_metrics["val_rmse"]) == pytest.approx(rmse(expected, TESTS))


def test_validate_test_and_predict_take_known_and_new_tasks():
    trainer, module = trainer_with(), LifelongModule(Hierarchical(), TRAINS[:5])
    trainer.fit(module)
    expected = pytest.approx(rmse(module.learner, TESTS))
    assert trainer.validate(module, TESTS) == [{"val_rmse": expected}]
    assert trainer.test(module, DataLoader(TESTS, batch_size=None)) == [{"test_rmse": expected}]
    known, new = trainer.predict(module, [TESTS[0], ("new", TESTS[9].x)])
    assert torch.equal(known, module.learner.predict("task 0", TESTS[0].x))
    assert torch.equal(new, module.learner.predict(None, TESTS[9].x))
    with pytest.raises(InputError, match="Give the Trainer the tasks"):
        trainer.test(module)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resumed_run_ends_with_the_same_scores(stop):
    def run(resume=None, **options):
        scoring, curve = Scoring(TESTS, {"pooled": Pooled()}), TransferCurve(TRAINS[-1:], TESTS)
        callbacks = (scoring, curve, BanditRegret(), OnlinePredictions([], {}))
        trainer = trainer_with(*callbacks, TaskCheckpoint("c", every=1), max_epochs=1, **options)
        trainer.fit(LifelongModule(batch_learner(), TRAINS[:4]), ckpt_path=resume)
        return scoring.board, curve.points

    whole = run()
    run(max_steps=stop)
    released = {"Scoring", "TransferCurve", "BanditRegret", "OnlinePredictions"}
    assert set(torch.load("c")["callbacks"]) == released
    assert run("c") == whole


def test_mixed_precision_reaches_the_networks():
    scoring = Scoring(TESTS, {"fine_tuning": FineTuning(epochs=1)})
    module = LifelongModule(Deep(epochs=3), TRAINS[:2])
    trainer_with(scoring, precision="bf16-mixed").fit(module)
    expected = taught(Deep(epochs=3, precision="bf16-mixed"), TRAINS[:2])
    expect_same(saved(module.learner), saved(expected), "it differs")
    assert scoring.baselines["fine_tuning"].precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("make", "precision"), [(Hierarchical, "bf16-true"), (Deep, "16-true"), (Deep, "64-true")]
)
def test_a_precision_that_cannot_be_obeyed_is_refused(make, precision):
    with pytest.raises(InputError, match=f"precision must be one of .*, not '{precision}'"):
        trainer_with(precision=precision).fit(LifelongModule(make(), TRAINS))
