"""Small model files that ask for much memory are refused before they get it."""

import json
import zipfile

import pytest
import torch

from tests.support.tables import chain, model_of
from torch_lifelong import load
from torch_lifelong.core.state.codecs import RecordCodec
from torch_lifelong.core.state.records import Records, Rows, to_bytes
from torch_lifelong.errors import InputError


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    model_of(chain(2, 9)).save(folder := tmp_path_factory.mktemp("model"))
    return torch.load(folder / "model.pt")


def config(package, name, /, **arguments):
    module = "torch.nn" if package == "nn" else f"torch_lifelong.{package}"
    return {"module": module, "class": name, "arguments": arguments}


def nested(depth):
    value = [1]
    for _ in range(depth):
        value = [value, value]
    return value


class Bytes:
    def __reduce__(self):
        return bytearray, (10**8,)


LINEAR = config("nn", "Linear", in_features=2000, out_features=2000)
BERT = json.dumps({"model_type": "bert", "num_hidden_layers": 10**4})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (config("nn", "Linear", in_features=6000, out_features=6000), "far larger"),
        (config("nn", "Embedding", num_embeddings=10**7, embedding_dim=4), "far larger"),
        ([LINEAR] * 10, "far larger"),
        (config("extractors", "Perceptron", widths=[1] * 9000), "far larger"),
        (config("extractors", "ConvNet", channels=1600), "far larger"),
        (config("extractors", "MLP", depth=10**4), "depth of MLP"),
        (config("extractors", "RandomFilters", filters=10**6), "filters of RandomFilters"),
        (config("learners", "ClassIncremental", expansion=10**9), "expansion"),
        (config("learners", "EWALL", n_particles=10**9), "n_particles"),
        (
            config("extractors", "HuggingFace", name="", files={"items": {"config.json": BERT}}),
            "num_hidden_layers",
        ),
        (config("extractors", "Timm", name="resnet18"), "would download"),
        (nested(22), "far more values"),
        (torch.zeros(1).expand(10**5, 10**5), "far more values"),
        (Bytes(), "bytearray"),
    ],
    ids=range(14),
)
def test_a_small_file_may_not_ask_for_much(contents, part, message, tmp_path):
    torch.save(contents | {"extractor": part}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"{message}.*trust=true"):
        load(tmp_path)


def test_an_archive_that_unpacks_to_much_more_loads_only_with_trust(contents, tmp_path):
    torch.save(contents | {"padding": torch.zeros(10**6)}, tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(InputError, match="unpacks to"):
        load(tmp_path)
    assert len(load(tmp_path, trust=True).learner.names) == 2


def test_a_record_may_not_claim_more_numbers_than_it_has():
    codec = RecordCodec(Rows, "cpu")
    with pytest.raises(InputError, match="do not match its length"):
        codec.decode(b'[["float64",[9999,9999]],["float64",[1]]]\n' + bytes(16))
    with pytest.raises(InputError, match="impossible shapes"):
        codec.decode(b'[["float64",[0,9999999999]],["float64",[0]]]\n')
    empty = {"x": torch.empty(0), "y": torch.empty(0)}
    with pytest.raises(InputError, match="impossible shapes"):
        Records(Rows).load_state_dict(empty | {"shapes": to_bytes({"a": [[0, 10**10], [0]]})})
