import json
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from tests.support.configs import choices, configured
from tests.support.pretend import GPU
from tests.support.processes import on_ranks
from torch_lifelong import Model, Task, load
from torch_lifelong.cli.config import create_learner
from torch_lifelong.errors import InputError
from torch_lifelong.extractors import Perceptron
from torch_lifelong.learners import Continual, Deep
from torch_lifelong.learners.continual import (
    AGEM,
    EWC,
    SI,
    Crop,
    DERpp,
    Flip,
    ICaRL,
    Joint,
    LoRA,
    LwF,
    Replay,
)
from torch_lifelong.loop import AtomicCheckpointIO, LifelongModule, TaskCheckpoint
from torch_lifelong.loop.checkpoints import Stopped
from torch_lifelong.model.persist.serialization import get_config
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught
from torch_lifelong.utils.random import seeded

TASKS = related_tasks("multiclass", 3, 24)
MIXES = {
    "replay": lambda: [Replay(20, online=True), EWC(10, rows=8), SI()],
    "derpp": lambda: [DERpp(20), LwF(), AGEM(10, 4)],
    "icarl": lambda: [ICaRL(12)],
    "joint": lambda: [Joint()],
    "lora": lambda: [LoRA(2)],
}


def made(mix, layers=(nn.BatchNorm1d, nn.Dropout), **settings):
    with seeded(0):
        network = nn.Sequential(
            nn.Linear(8, 6),
            *(nn.Dropout() if each is nn.Dropout else each(6) for each in layers),
            nn.Tanh(),
        )
    settings = {
        "epochs": 2,
        "min_steps": 0,
        "batch_size": 8,
        "scheduler": "CosineAnnealingLR",
    } | settings
    return Continual(
        network, MIXES[mix](), scenario="task" if mix == "lora" else "class", **settings
    )


def fit(learner, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_checkpointing": bool(callbacks), "enable_progress_bar": False}
    plugins = [AtomicCheckpointIO()]
    trainer = Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=list(callbacks),
        plugins=plugins,
        **quiet,
        **options,
    )
    trainer.fit(LifelongModule(learner, TASKS), ckpt_path=resume)
    return learner


class Warned(Callback):
    def __init__(self, step):
        self.step = step

    def on_steps_taken(self, trainer, module):
        if module.learner.n_steps == self.step:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("mix", "step"), [*((mix, 9) for mix in MIXES), ("replay", 2), ("replay", 16), ("derpp", 18)]
)
def test_a_run_that_is_stopped_in_mid_task_resumes_exactly(mix, step, tmp_path):
    path = tmp_path / "checkpoint"
    with pytest.raises(Stopped):
        fit(made(mix), Warned(step), TaskCheckpoint(path), log_every_n_steps=1)
    resumed = fit(made(mix), TaskCheckpoint(tmp_path / "later"), resume=path)
    assert json.loads(torch.load(path)["state_dict"]["learner._extra_state"].numpy().tobytes())[2][
        "step"
    ]
    expect_same(saved(resumed), saved(taught(made(mix), TASKS)), "the runs differ")


def test_it_trains_in_train_mode_on_fresh_augmentations_and_predicts_in_neither():
    seen = []

    def noisy(batch):
        seen.append(noise := torch.rand(()))
        return batch + noise

    learner = taught(made("joint", augment=[noisy]), TASKS[:1])
    assert len({float(each) for each in seen}) == 6
    assert learner.extractor.module[1].num_batches_tracked == 6
    assert torch.equal(*(learner.predict(None, TASKS[0].x) for _ in range(2)))


def test_the_trainers_clipping_bounds_each_step():
    learner = Continual(Perceptron([4]), optimizer="SGD", lr=1, epochs=1, min_steps=0)
    assert 0 < fit(learner, gradient_clip_val=1e-3).extractor.bias.norm() <= 3e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16-mixed"},
        {"precision": "16-mixed"},
        {"optimizer": "LBFGS", "lr": 0.1, "min_steps": 2},
    ],
)
def test_it_learns_in_mixed_precision_and_with_a_closure(settings):
    learner = taught(
        Continual(Perceptron([9]), [SI()], **{"lr": 0.03, "epochs": 1, "min_steps": 25} | settings),
        TASKS[:2],
    )
    assert (learner.predict(None, TASKS[1].x).argmax(1) == TASKS[1].y).double().mean() > 0.8


def test_divergence_is_named_and_changes_nothing():
    learner = taught(Continual(Perceptron([4]), [EWC(1e30), DERpp(9)], optimizer="SGD"), TASKS[:1])
    before = saved(learner)
    with pytest.raises(InputError, match="diverged on task 'task 1'"):
        learner.learn(TASKS[1])
    expect_same(before, saved(learner), "a failure changed the state")


def predictions():
    return taught(made("derpp", ()), TASKS).predict(None, TASKS[0].x)


@pytest.mark.slow
def test_two_ranks_match_one():
    for found in on_ranks(predictions, 2):
        torch.testing.assert_close(found, predictions(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("mix", ["replay", "derpp", "icarl", "joint"])
def test_the_gpu_matches_the_cpu(mix, gpu):
    expected = taught(made(mix, (), options={"fused": False}), TASKS).predict(None, TASKS[0].x)
    with gpu:
        found = taught(made(mix, (), options={"fused": False}).to(GPU), TASKS).predict(
            None, TASKS[0].x
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-2)


@pytest.mark.parametrize("make", [Continual, Deep])
def test_recurrent_layers_are_in_train_mode_whenever_they_have_gradients(make):
    modes = set()

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LSTM(4, 3, 2, batch_first=True, dropout=0.5)

        def forward(self, rows):
            modes.update([self.layer.training] * torch.is_grad_enabled())
            return self.layer(rows.view(-1, 2, 4))[0][:, -1]

    options = {"strategies": [EWC(rows=2)], "min_steps": 0} if make is Continual else {}
    learner = taught(make(Recurrent(), epochs=1, **options), TASKS[:1])
    assert modes == {True}
    assert (learner.extractor.module.layer.training, learner.extractor.module.layer.dropout) == (
        False,
        0.5,
    )


def test_crops_are_shifts_and_flips_are_mirrors():
    images = torch.arange(1, 61).view(1, 3, 4, 5).expand(200, -1, -1, -1).byte()
    padded = nn.functional.pad(images[0], (1, 1, 1, 1))
    shifts = {padded[:, i : i + 4, j : j + 5].numpy().tobytes() for i in range(3) for j in range(3)}
    with seeded(0):
        assert {each.numpy().tobytes() for each in Crop(1)(images)} == shifts
        assert {int(each[0, 0, 0]) for each in Flip()(images)} == {1, 5}


def test_streamed_inputs_give_what_held_ones_do(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(20, 3, 4), dtype=np.uint8)
    task = Task("a", images, np.arange(20) % 2, "multiclass")
    expected = saved(taught(Continual(Perceptron([4]), batch_size=8, min_steps=0), [task]))
    monkeypatch.setattr("torch_lifelong.learners.continual.loading.HELD_BYTES", 0)
    expect_same(
        expected,
        saved(taught(Continual(Perceptron([4]), batch_size=8, min_steps=0), [task])),
        "differ",
    )


@pytest.mark.slow
def test_images_are_learned_continued_predicted_and_exported(command, photos):
    settings = "extractor=convnet extractor.channels=8 learner.min_steps=15 learner.lr=0.01"
    command(
        "train",
        f"data.path={photos} strategy=[replay,ewc] learner.augment=[crop,flip] out=a",
        settings,
        "+trainer.log_every_n_steps=5 data.learn_held_out=false",
    )
    summary = json.loads(Path("a/summary.json").read_text())
    assert (summary["scenario"], summary["score"], summary["continual"]["average_accuracy"]) == (
        "class",
        1,
        1,
    )
    assert pd.read_csv("a/matrix.csv").notna().all(axis=None)
    assert pd.read_csv("a/logs/version_0/metrics.csv").loss.count() == 9
    command("train", f"model=a data.path={photos} out=b")
    command("predict", f"model=b data.path={photos} out=p.csv")
    found = pd.read_csv("p.csv")
    assert (found.prediction == found.image.str.split("/").str[1]).all()
    command("export", "model=b task=7 out=e.pt2")
    inputs = load("b").learner.extractor.prepare(sorted(photos.glob("7/red/*")))
    assert torch.export.load("e.pt2").module()(inputs).argmax(1).tolist() == [2] * 4


@pytest.mark.slow
def test_each_task_of_texts_has_an_adapter_of_its_own(tiny_models, tmp_path):
    from torch_lifelong.extractors import HuggingFace

    texts = ["good food", "very bad day"] * 4
    first = pd.DataFrame({"task": "a", "text": texts, "y": ["up", "down"] * 4})
    learner = Continual(HuggingFace(str(tiny_models / "text")), [LoRA(2)], lr=0.03, min_steps=20)
    frozen = saved(learner.extractor)
    model = Model(learner, input="text", scenario="task").learn(first)
    expected = model.predict(first)
    model.save(tmp_path)
    second = first.assign(task="b", y=first.y[::-1].tolist())
    model = load(tmp_path).learn(second)
    pd.testing.assert_frame_equal(model.predict(first), expected)
    assert model.predict(second).prediction.tolist() == second.y.tolist()
    expect_same(frozen, saved(model.learner.extractor), "the network moved")
    model.export("b", tmp_path / "b.pt2")
    found = torch.export.load(tmp_path / "b.pt2").module()(learner.extractor.prepare(texts))
    torch.testing.assert_close(found, model.learner.predict("b", texts), rtol=0, atol=1e-5)


@pytest.mark.parametrize("choice", choices("strategy"))
def test_each_configured_strategy_is_built_as_its_class_is_by_default(choice):
    (strategy,) = create_learner(configured(f"learner=continual {choice}")).strategies
    assert get_config(strategy) == get_config(type(strategy)())


OTHERS = [Task(task.name, task.x, task.y + 3 * t, "multiclass") for t, task in enumerate(TASKS)]


@pytest.mark.parametrize("optimizer", ["Rprop", "Adafactor", "LBFGS", "Adagrad"])
def test_any_optimiser_trains_new_outputs(optimizer):
    lr, steps = {"LBFGS": (0.1, 2), "Adafactor": (0.3, 30)}.get(optimizer, (0.1, 20))
    learner = taught(
        Continual(Perceptron([9]), optimizer=optimizer, lr=lr, epochs=1, min_steps=steps), OTHERS
    )
    assert (learner.predict(None, OTHERS[2].x).argmax(1) == 6 + OTHERS[2].y).double().mean() > 0.7


def test_adapters_forget_nothing_under_weight_decay_and_batch_norms():
    learner = made("lora", (partial(nn.BatchNorm1d, affine=False),), options={"weight_decay": 0.1})
    expected = taught(learner, TASKS[:1]).predict("task 0", TASKS[0].x)
    torch.testing.assert_close(taught(learner, TASKS[1:]).predict("task 0", TASKS[0].x), expected)


@pytest.mark.parametrize("mix", ["replay", "derpp", "icarl"])
def test_double_precision_and_a_last_row_of_its_own(mix):
    learner = made(mix, batch_size=23)
    learner.extractor.double()
    predictions = taught(learner, OTHERS).predict(None, TASKS[0].x)
    assert {parameter.dtype for parameter in learner.extractor.parameters()} == {torch.float64}
    in_single_precision = taught(made(mix, batch_size=23), OTHERS).predict(None, TASKS[0].x)
    assert predictions.shape == (24, 9)
    assert torch.allclose(predictions, in_single_precision, atol=0.01)


def test_rows_of_tokens_reach_an_embedding():
    tokens = torch.arange(40).view(20, 2) % 4
    network = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Flatten())
    learner = taught(
        Continual(network, optimizer="SGD", lr=0.5), [Task("a", tokens, tokens[:, 0], "multiclass")]
    )
    assert learner.predict(None, tokens[:2]).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"scheduler": "StepLR"},
        {"scheduler": "cosine"},
        {"optimizer": "Muon"},
        {"optimizer": partial(torch.optim.SparseAdam)},
        {"extractor": nn.LazyLinear(2)},
    ],
)
def test_what_would_fail_at_the_first_step_is_refused_at_once(settings):
    with pytest.raises(InputError):
        Continual(**settings)


@pytest.mark.parametrize("make", [Continual, Deep])
def test_a_network_that_fails_is_named_with_the_shape_of_its_batch(make):
    with pytest.raises(InputError, match=r"extractor failed on a batch of shape \(\d+, 8\)"):
        make(nn.Linear(3, 2)).learn(TASKS[0])
