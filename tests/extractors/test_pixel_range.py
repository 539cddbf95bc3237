"""Images of 16 bits or floats share one scale."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from torch_lifelong import Model, load
from torch_lifelong.core.images import open_image
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.data.encode.pixels import range_of
from torch_lifelong.errors import InputError
from torch_lifelong.extractors import ConvNet, Extraction
from torch_lifelong.learners import Isolated

RAMP = np.linspace(0, 1, 900).reshape(30, 30)


def ramp(low, high, dtype=np.uint16):
    return Image.fromarray((low + (high - low) * RAMP).astype(dtype))


def with_pixels(image, value, count):
    values = np.array(image)
    values.flat[:count] = value
    return Image.fromarray(values)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([ramp(0, 200, np.uint8)], None),
        ([ramp(100, 245), ramp(0, 200, np.uint8)], (0, 255)),
        ([ramp(0, 900), ramp(0, 3000)], (0, 4095)),
        ([ramp(0, 1.9)], (0, 1)),  # a mask
        ([ramp(0, 60_000)], (0, 65_535)),
        ([with_pixels(ramp(0, 900), 65_535, 2)], (0, 1023)),  # hot pixels
        ([ramp(0, 900)] * 9 + [ramp(50_000, 65_535)], (0, 1023)),  # an overexposed frame
        ([ramp(29_000, 29_800)], (28_900, 29_900)),
        ([ramp(-400, 400, np.int32)], (-500, 500)),
        ([ramp(0, 0.9, np.float32)], (0, 1)),
        ([with_pixels(ramp(0, 0.003, np.float32), np.nan, 99)], (0, 1 / 256)),
        ([with_pixels(ramp(0, 900, np.float32), -9999, 99)], (0, 1023)),
    ],
)
def test_the_range_of_a_set(images, expected):
    assert range_of(Inputs(images)) == (expected and pytest.approx(expected, rel=0.01))


def png(values):
    """Write 16-bit colours, which Pillow cannot."""
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def tiff(values, compression=1):
    data = values.astype("<u2").tobytes()
    data = data if compression == 1 else zlib.compress(data)
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: compression, 262: 2, 273: 122}
    tags |= {277: 3, 278: len(values), 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


@pytest.mark.parametrize("write", [png, tiff, lambda values: tiff(values, 8)])
def test_colours_keep_their_low_bits(write, tmp_path):
    values = np.random.default_rng(0).integers(0, 1024, (5, 4, 3))
    (tmp_path / "0.png").write_bytes(write(values))
    pixel_range = range_of(Inputs([tmp_path / "0.png"]))
    (item,) = Inputs([tmp_path / "0.png"], pixel_range)
    assert np.array_equal(open_image(item), (values * 255 / 1023).round())


def table(folder, tops):
    """Make images whose only difference is their brightness."""
    for top in tops if folder else ():
        ramp(0, top).save(folder / f"{top}.tif")
    x = [str(folder / f"{top}.tif") if folder else ramp(0, top) for top in tops]
    return pd.DataFrame({"x": np.fromiter(x, object), "y": tops})


def new(workers=0):
    extraction = Extraction(workers=workers)
    return Model(Isolated(), None, input="x", extractor=ConvNet(8), extraction=extraction)


@pytest.mark.parametrize(("are_files", "workers"), [(True, 0), (True, 1), (False, 0)])
def test_a_saved_model_and_the_cache_keep_to_the_set_s_scale(are_files, workers, tmp_path):
    folder, tops = tmp_path if are_files else None, [100, 300, 500, 1000]
    new().learn(table(folder, tops[:2] * 2 + [200]))  # caches two of the images at another scale
    new(workers).learn(table(folder, tops)).save(tmp_path / "model")
    model, rows = load(tmp_path / "model"), table(folder, tops[:2])
    as_bytes = [
        Image.fromarray((np.asarray(ramp(0, top)) / 1023 * 255).round().astype(np.uint8))
        for top in tops[:2]
    ]
    expected = model.tasks(rows.assign(x=np.fromiter(as_bytes, object)))[0].x
    assert np.allclose(model.tasks(rows)[0].x, expected, atol=1e-5)


def test_images_on_another_scale_are_refused(tmp_path):
    model = new().learn(table(tmp_path, [100, 150, 200]))
    with pytest.raises(InputError, match="0 to 60000, but the model reads 0 as black and 255"):
        model.predict(table(tmp_path, [60_000]))
