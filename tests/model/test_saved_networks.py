"""Whatever network a model saves, it loads again, or it is refused before any training."""

import threading
from copy import deepcopy
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.tables import chain, model_of
from torch_lifelong import Model, load
from torch_lifelong.errors import InputError
from torch_lifelong.extractors import MLP
from torch_lifelong.learners import Continual, Isolated
from torch_lifelong.learners.continual import EWC
from torch_lifelong.runs import train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
Y = torch.arange(24) % 2
X = torch.randn(24, 2, 3, generator=torch.Generator().manual_seed(0)) + Y[:, None, None]


def around(*layers):
    return nn.Sequential(nn.Flatten(), *layers, nn.Tanh())


def hooked():
    (layer := nn.Linear(6, 5)).register_forward_hook(lambda _, __, output: 3 * output)
    return around(layer)


def local():
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    return around(Local(6, 5))


def lazy():
    (network := around(nn.LazyLinear(5)))(X)
    return network


def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return around(first, nn.ReLU(), second)


def frozen():
    return around(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 5))


def pruned_extractor():
    prune.l1_unstructured((extractor := MLP(8)).layers[0][0], "weight", 0.5)
    return extractor


def changed_extractor():
    (extractor := MLP(8)).layers[0][1] = nn.Sigmoid()
    return extractor


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = parametrizations.weight_norm(nn.GRU(3, 4, batch_first=True), "weight_hh_l0")

    def forward(self, x):
        return self.gru(x)[0]


NETWORKS = {
    "spectral_norm": lambda: around(nn.utils.spectral_norm(nn.Linear(6, 5))),
    "weight_norm": lambda: around(nn.utils.weight_norm(nn.Linear(6, 5))),
    "parametrized_spectral": lambda: around(parametrizations.spectral_norm(nn.Linear(6, 5))),
    "parametrized_weight": lambda: around(parametrizations.weight_norm(nn.Linear(6, 5))),
    "orthogonal": lambda: around(parametrizations.orthogonal(nn.Linear(6, 5))),
    "pruned": lambda: around(prune.l1_unstructured(nn.Linear(6, 5), "weight", 0.5)),
    "scripted": lambda: torch.jit.script(around(nn.Linear(6, 5))),
    "compiled": lambda: torch.compile(around(nn.Linear(6, 5)), backend="eager"),
    "recurrent": Recurrent,
} | {
    make.__name__: make
    for make in (hooked, local, lazy, tied, frozen, pruned_extractor, changed_extractor)
}
PLAIN = ("lazy", "tied", "frozen")  # These load without trust.


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "compiled")) for name in NETWORKS],
)
def test_a_network_predicts_and_learns_alike_after_loading(name, is_trained, tmp_path):
    torch.manual_seed(0)
    network = NETWORKS[name]()
    if is_trained:
        model = Model(Continual(network, min_steps=3, epochs=1, lr=0.05), kind="multiclass")
    else:
        model = Model(Isolated(), extractor=network, kind="multiclass")
    model.learn({"x": X, "y": Y, "task": ["a"] * 24}).save(tmp_path)
    again, rows = load(tmp_path, trust=name not in PLAIN), {"x": X, "task": ["a"] * 24}
    pd.testing.assert_frame_equal(again.predict(rows), model.predict(rows))
    for each in (model, again):
        each.learn({"x": -X, "y": Y, "task": ["b"] * 24})
    again.save(tmp_path)
    pd.testing.assert_frame_equal(load(tmp_path, trust=True).predict(rows), model.predict(rows))


@pytest.mark.parametrize("name", ["pruned", "weight_norm", "spectral_norm"])
def test_a_network_is_saved_straight_after_its_gradients_by_row(name, tmp_path):
    model = Model(Continual(NETWORKS[name](), [EWC()], min_steps=3), kind="multiclass")
    model.learn({"x": X, "y": Y, "task": ["a"] * 24}).save(tmp_path)
    assert load(tmp_path, trust=True).predict({"x": X}).equals(model.predict({"x": X}))


def test_an_extractor_with_a_computed_weight_can_be_copied():
    extractor = pruned_extractor()
    torch.testing.assert_close(deepcopy(extractor)(X), extractor(X))


@pytest.mark.parametrize("augment", [lambda x: 2 * x, partial(torch.mul, other=2)])
def test_a_function_among_the_settings_is_saved(augment, tmp_path):
    learner = Continual(MLP(4), augment=augment, min_steps=1)
    Model(learner).learn({"x": X, "y": Y, "task": ["a"] * 24}).save(tmp_path)
    assert load(tmp_path, trust=True).learner.augment[0](torch.ones(1)) == 2
    with pytest.raises(InputError, match="trust=true"):
        load(tmp_path)


def test_a_local_learner_loads_on_the_python_that_saved_it(tmp_path):
    class Local(Isolated):
        def components(self):
            return {"mine": torch.ones(1)}

    model_of(chain(2, 9), Local()).save(tmp_path)
    assert list(load(tmp_path, trust=True).learner.components()) == ["mine"]
    saved = torch.load(tmp_path / "model.pt")
    saved["learner"]["python"] = "3.10"
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"code for Python 3\.10"):
        load(tmp_path, trust=True)


class Locked(nn.Flatten):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def test_a_run_refuses_what_cannot_be_saved_but_learning_alone_does_not(tmp_path):
    model = Model(Isolated(), extractor=Locked(), kind="multiclass")
    rows = {"x": X, "y": Y, "task": ["a"] * 24}
    with pytest.raises(InputError, match=r"Locked cannot be saved.*lock"):
        train(model, rows, out=tmp_path / "run")
    assert not model.learner.names
    with pytest.raises(InputError, match="Locked cannot be saved"):
        model.learn(rows).save(tmp_path)
    assert len(model.predict(rows)) == 24


def test_a_state_that_does_not_fit_is_not_called_damage(tmp_path):
    model_of(chain(2, 9)).save(tmp_path)
    saved = torch.load(tmp_path / "model.pt")
    saved["state"]["surplus"] = torch.ones(1)
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"cannot be rebuilt.*surplus") as caught:
        load(tmp_path)
    assert "damaged" not in str(caught.value)
