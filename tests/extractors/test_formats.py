import sys

import numpy as np
import pytest
from PIL import Image

from torch_lifelong.core.images import open_image
from torch_lifelong.core.inputs import names_an_image
from torch_lifelong.data.sources import read_folder
from torch_lifelong.errors import InputError, InputWarning

ORANGE = Image.new("RGB", (16, 32), (250, 120, 10))


@pytest.mark.parametrize(
    "ending", ["jfif", "JPE", "mpo", "jp2", "avif", "tga", "pcx", "qoi", "dds"]
)
def test_a_format_that_pillow_reads_is_an_image(ending, tmp_path):
    (tmp_path / "a").mkdir()
    ORANGE.save(tmp_path / f"a/0.{ending}")
    (name,) = read_folder(tmp_path).x
    assert names_an_image(name)
    assert np.allclose(open_image(tmp_path / name), ORANGE, atol=4)


def test_other_files_are_not_images_though_pillow_knows_their_ending(tmp_path):
    (tmp_path / "a").mkdir()
    ORANGE.save(tmp_path / "a/0.png")
    for name in ("labels.h5", "notes.pdf", "film.mpg", "ride.fit"):
        (tmp_path / "a" / name).write_text("not an image")
    with pytest.warns(InputWarning, match=r"left out \(4\)"):
        assert read_folder(tmp_path).x.tolist() == ["a/0.png"]


@pytest.mark.parametrize("name", ["0.HEIC", "0.jpg"])
def test_heic_is_read_upright(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    heif = pytest.importorskip("pillow_heif").from_pillow(ORANGE)
    heif.save(tmp_path / name, exif=exif.tobytes())
    assert names_an_image(name)
    assert np.allclose(open_image(tmp_path / name), ORANGE.rotate(-90, expand=True), atol=4)


def test_heic_names_the_library_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "0.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    with pytest.raises(InputError, match=r"0\.heic.*torch-lifelong\[heic\]"):
        open_image(tmp_path / "0.heic")


def test_a_palette_s_transparent_colour_is_white(tmp_path):
    image = Image.new("P", (2, 1))
    image.putpalette([9, 9, 9, 250, 120, 10])
    image.putpixel((1, 0), 1)
    image.save(tmp_path / "0.gif", transparency=0)
    assert np.asarray(open_image(tmp_path / "0.gif")).tolist() == [[[255] * 3, [250, 120, 10]]]


def test_a_grey_tiff_is_turned_upright(tmp_path):
    grey, exif = np.arange(12, dtype=np.uint8).reshape(3, 4), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "0.tif", exif=exif)
    assert np.array_equal(np.asarray(open_image(tmp_path / "0.tif"))[..., 0], grey)


def test_damaged_exif_data_is_passed_over(tmp_path):
    ORANGE.save(tmp_path / "0.png", exif=b"Exif\0\0damaged!!")
    assert np.array_equal(open_image(tmp_path / "0.png"), ORANGE)
