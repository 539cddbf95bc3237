import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torch_lifelong import Model, load
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.data.sources import read_folder
from torch_lifelong.errors import InputError
from torch_lifelong.extractors import Concatenated, ConvNet, Extraction, HuggingFace, Network, Timm
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.learners import EWALL, Hierarchical, Isolated
from torch_lifelong.report.guarantees import guarantee
from torch_lifelong.representations import Backbones

ARRAYS = np.random.default_rng(0).random((20, 3, 4, 4), np.float32)


def features(module, items=ARRAYS, **settings):
    extraction = Extraction(**settings)
    return Frozen(module).features(Inputs(items), extraction)["extractor"], extraction.n_computed


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Dropout())


def test_cached_features_are_those_of_one_call_for_each_input():
    expected = torch.cat([network().eval()(torch.tensor(x[None])).flatten(1) for x in ARRAYS])
    module = network()
    assert features(module, ARRAYS[[0, 1, 0]])[1] == 2
    found, count = features(module, batch_size=7)
    assert count == 18
    assert np.allclose(found, expected.detach(), atol=1e-6)
    assert features(network(), ARRAYS[::-1])[1] == 0
    assert not module[1].running_mean.any()


def test_other_weights_layers_or_preprocessing_miss_the_cache():
    features(network())
    shifted = network()
    shifted[1].running_mean += 1
    for module in (shifted, network().append(nn.ReLU()), Network(network(), size=8)):
        assert features(module)[1] == len(ARRAYS)


def test_an_image_is_known_by_its_content(photos):
    first, second = photos / "7/red/0.png", photos / "7/blue/0.png"
    before, _ = features(ConvNet(8), [first, second])
    shutil.copy(second, first)
    after, count = features(ConvNet(8), [first])
    assert count == 0
    assert (after[0] == before[1]).all()


def test_a_damaged_or_half_written_file_costs_only_its_own_features(feature_cache):
    expected, _ = features(network(), ARRAYS[:5])
    (file,) = feature_cache.glob("*/*.npz")
    features(network())
    file.with_name(".other.npz.1.partial").write_bytes(b"half")
    file.write_bytes(file.read_bytes()[:100])
    found, count = features(network())
    assert count == 5
    assert (found[:5] == expected).all()


def test_runs_at_the_same_time_share_a_cache():
    modules, parts = [network() for _ in range(4)], [ARRAYS[start:] for start in (0, 0, 0, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(features, modules, parts))
    found, count = features(network())
    assert count == 0
    assert all(np.allclose(each, found[-len(each) :], atol=1e-6) for each, _ in results)


def test_text_features_do_not_depend_on_the_padding(tiny_models):
    extractor, texts = HuggingFace(str(tiny_models / "text")), ["good", "very very bad day", ""]
    tokens = (extractor.processor(text, return_tensors="pt") for text in texts)
    expected = torch.cat([extractor.model(**each).last_hidden_state.mean(1) for each in tokens])
    assert np.allclose(features(extractor, texts)[0], expected.detach(), atol=1e-5)


def test_a_saved_model_needs_neither_its_source_nor_new_features(tiny_models, photos, tmp_path):
    source, table = shutil.copytree(tiny_models / "image", tmp_path / "vit"), read_folder(photos)
    model = Model(Hierarchical(), extractor=HuggingFace(str(source))).learn(table)
    model.save(tmp_path / "model")
    shutil.rmtree(source)
    loaded = load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(table), model.predict(table))
    assert loaded.extraction.n_computed == 0
    loaded.extraction = Extraction(cache=False)
    assert loaded.predict(table).prediction.tolist() == table.y.tolist()


def test_a_foreign_network_loads_only_with_trust(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Mine(torch.nn.Linear):\n"
        "    def __init__(self, forgotten): super().__init__(4, forgotten)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arrays = {"x": ARRAYS, "y": ARRAYS[:, 0, 0, 0], "task": np.arange(20) % 2}
    model = Model(Isolated(), extractor=__import__("mine").Mine(2)).learn(arrays)
    model.save(tmp_path)
    del sys.modules["mine"]
    with pytest.raises(InputError, match=r"mine\.Mine.*trust=true"):
        load(tmp_path)
    assert "mine" not in sys.modules
    assert load(tmp_path, trust=True).predict(arrays).equals(model.predict(arrays))


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install 'torch-lifelong\[timm\]'"):
        Timm("resnet18")


def test_ewa_ll_finds_the_backbone_that_sees_colour(photos, tmp_path):
    bank = Concatenated({"grey.8": ConvNet(8, colour=False), "colour": ConvNet(16)})
    table = read_folder(photos)
    model = Model(EWALL(Backbones()), extractor=bank).learn(table)
    assert model.learner.representation.widths == {"grey.8": 72, "colour": 144}
    assert guarantee(model.learner).lines[0] == "The best backbone alone is colour."
    alone = Model(EWALL(Backbones(combine=False)), extractor=bank).learn(table)
    assert alone.learner.weights()[1] > 0.9
    model.save(tmp_path)
    assert load(tmp_path).predict(table).prediction.tolist() == table.y.tolist()
