import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from torch_lifelong import Model
from torch_lifelong.core.images import open_image
from torch_lifelong.data.episodes import class_splits, episodes
from torch_lifelong.data.sources import from_dataset, read_folder
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.extractors import ConvNet, Extraction
from torch_lifelong.learners import Isolated

GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).rotate(90, expand=True).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        sideways,
        *(
            lambda path, mode=mode: Image.fromarray(GREY).convert(mode).save(path)
            for mode in ("L", "LA", "P", "RGBA")
        ),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    ],
)
def test_any_way_of_saving_a_picture_gives_the_same_pixels(save, tmp_path):
    save(tmp_path / "a.png")
    assert (np.asarray(open_image(tmp_path / "a.png")) == GREY[..., None]).all()


def test_what_is_transparent_is_white():
    assert open_image(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)


def test_litter_is_passed_over_and_other_files_are_named(photos):
    clean = read_folder(photos)
    for name in (".DS_Store", "7/red/._0.png", "7/Thumbs.db", "7/notes.txt"):
        (photos / name).write_text("x")
    with pytest.warns(InputWarning, match=r"\(1\): '7/notes.txt'"):
        assert read_folder(photos).equals(clean)
    assert list(clean.task.unique()) == ["007", "7", "leeds"]


def test_an_image_at_another_depth_is_named(photos):
    (photos / "7/red/0.png").rename(photos / "7/0.png")
    with pytest.raises(InputError, match=r"7/0\.png' is out of place"):
        read_folder(photos)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_image_is_named_and_nothing_is_learned(photos, workers):
    file = photos / "leeds/red/0.png"
    file.write_bytes(file.read_bytes()[:200])
    model = Model(Isolated(), extractor=ConvNet(8), extraction=Extraction(workers=workers))
    with pytest.raises(InputError, match=r"^Cannot read the image '.*leeds/red/0\.png'"):
        model.learn(read_folder(photos))
    assert not model.learner.names


def test_splits_use_every_row_once_and_keep_each_site_s_classes_apart(photos):
    table = read_folder(photos)
    cut = class_splits(table, 2)
    assert sorted(cut.x) == sorted(table.x)
    assert cut.groupby("task").y.nunique().tolist() == [2, 2, 2, 2, 1]
    assert (cut.groupby("y").task.nunique() == 1).all()


def test_episodes_have_their_shots_and_other_queries(photos):
    shots, queries = episodes(read_folder(photos), 20, ways=3, shots=1, queries=2)
    assert shots.groupby(["task", "y"]).size().tolist() == [1] * 60
    assert queries.groupby(["task", "y"]).size().equals(2 * shots.groupby(["task", "y"]).size())
    assert shots.merge(queries, on="x").empty  # No episode is scored on what another learns.
    with pytest.raises(InputError, match="0 classes have that many rows"):
        episodes(read_folder(photos), 1, shots=5)


@pytest.mark.parametrize("extractor", [None, torch.nn.Flatten()])
def test_a_dataset_gives_what_its_arrays_do(extractor):
    x = torch.randn(30, 2, 3, generator=torch.Generator().manual_seed(0))
    arrays = {"x": x, "y": x.sum((1, 2)), "task": torch.arange(30) % 2}
    found, expected = (
        Model(Isolated(), extractor=extractor, scale=False).learn(data).predict(data)
        for data in (TensorDataset(*arrays.values()), arrays)
    )
    assert np.allclose(found, expected)
    with pytest.raises(InputError, match="Item 0 is not"):
        from_dataset(TensorDataset(x))
