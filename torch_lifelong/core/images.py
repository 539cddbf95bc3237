"""Decoding images to 8-bit RGB. A *deep* image has more than 8 bits a channel, or floats."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from torch_lifelong.errors import InputError

# The values of a deep image that become black and white.
PixelRange = tuple[float, float]

JPEG_ENDINGS = (".jfif", ".jpe", ".jpeg", ".jpg", ".mpo")
HEIF_ENDINGS = (".heic", ".heif", ".hif")
# Nothing but an image has one of these endings, unlike Pillow's .fit or .im.
USUAL_ENDINGS = (
    *(".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *JPEG_ENDINGS,
    *HEIF_ENDINGS,
)
# Pillow recognises these formats, but leaves their decoding to other programs.
_UNDECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_HEIF_HEADER = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_RANGE = "torch_lifelong.pixel_range"  # The key in an image's ``info``.

if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())  # Python 3.11 cannot subclass Path itself.


class _RangedPath(_ConcretePath):
    """A path that tells ``open_image`` its set's range, through any extractor's ``prepare``."""

    pixel_range: PixelRange | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return with_range, (Path(self), self.pixel_range)


def has_image_ending(name: str) -> bool:
    """Tell whether a file's name ends as that of a format that can be decoded."""
    if (name := name.lower()).endswith(USUAL_ENDINGS):
        return True
    kind = Image.registered_extensions().get(name[name.rfind(".") :])
    return kind in Image.OPEN and kind not in _UNDECODED


def is_image_file(path: Path) -> bool:
    """Tell by its ending whether a file is an image; for a rare ending, also by its header."""
    if path.name.lower().endswith(USUAL_ENDINGS):
        return True
    if has_image_ending(path.name):
        with suppress(InputError), _opened(path):
            return True
    return False


def with_range(item: Any, pixel_range: PixelRange) -> Any:
    """Return a path or an image that ``open_image`` scales by this range, if it is deep."""
    if isinstance(item, Path):
        item = _RangedPath(item)
        item.pixel_range = pixel_range
    elif isinstance(item, Image.Image) and _is_deep_grey(item):
        item = item.copy()
        item.info[_RANGE] = pixel_range
    return item


def open_image(item: Any) -> Image.Image:
    """Return an upright RGB image, with anything transparent laid on white."""
    if isinstance(item, str):
        raise InputError(f"This extractor takes images, but {item[:60]!r} names no image file.")
    if not isinstance(item, Path):
        image = item if isinstance(item, Image.Image) else _from_array(np.asarray(item))
        return _as_rgb(image, image.info.get(_RANGE))
    pixel_range = item.pixel_range if isinstance(item, _RangedPath) else None
    with _opened(item) as file:
        if pixel_range is None or not _is_deep_colour(file):
            return _as_rgb(file, pixel_range)
        values = _deep_colours(item)
        pixels = (values >> 8).astype(np.uint8)  # Any alpha channel has the full range.
        pixels[..., :3] = _to_bytes(values[..., :3], pixel_range)
        return _as_rgb(Image.fromarray(pixels), None)


def deep_values(item: Any) -> np.ndarray | None:
    """Return the values of a deep image or of its file, and ``None`` for anything else."""
    if isinstance(item, Image.Image):
        return np.asarray(item) if _is_deep_grey(item) else None
    if not isinstance(item, Path) or item.name.lower().endswith(JPEG_ENDINGS):
        return None
    with _opened(item) as file:
        if _is_deep_colour(file):
            return _deep_colours(item)[..., :3]
        return np.asarray(file) if _is_deep_grey(file) else None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open a file, and name it in any error of the block's decoding."""
    try:
        # Given a name, Pillow maps a grey TIFF into memory, and scrambles one that lies sideways.
        with path.open("rb") as stream:
            # The header decides, as phones also save HEIC under the ending .jpg.
            if _HEIF_HEADER.match(header := stream.read(32)) and b"avif" not in header:
                import_module("pillow_heif").register_heif_opener()
            with Image.open(stream) as file:
                yield file
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read the image {str(path)!r}: its format is unknown.") from error
    except ImportError as error:
        raise InputError(
            f"{str(path)!r} is a HEIC image, which needs pillow-heif ({error}): "
            "pip install 'torch-lifelong[heic]'"
        ) from error
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        RuntimeError,
        Image.DecompressionBombError,
    ) as error:
        raise InputError(f"Cannot read the image {str(path)!r}: {error}") from error


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(file: Image.Image) -> bool:
    """Tell whether a PNG or TIFF file that is not yet decoded has 16 bits for each colour."""
    tiles = getattr(file, "tile", ()) if file.format in ("PNG", "TIFF") else ()
    return bool(tiles) and all(_DEEP_COLOUR.fullmatch(_arguments(tile)[0]) for tile in tiles)


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Return the arguments of a tile's decoder, of which the first is the layout of its bytes."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _deep_colours(path: Path) -> np.ndarray:
    """Return upright 16-bit colours ``(height, width, channels)``.

    Pillow keeps only the high byte of each. Told the opposite byte order, it keeps the low one.
    """

    def swapped(tile: Any) -> Any:
        layout, *rest = _arguments(tile)
        is_little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
        return tile._replace(args=(layout[:-1] + ("B" if is_little else "L"), *rest))

    with Image.open(path) as first, Image.open(path) as second:
        second.tile = list(map(swapped, second.tile))
        high, low = (np.asarray(ImageOps.exif_transpose(file)) for file in (first, second))
    return high.astype(np.uint16) << 8 | low


def _as_rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    image.load()
    with suppress(SyntaxError):  # Damaged EXIF data says nothing of which way is up.
        image = ImageOps.exif_transpose(image)
    if _is_deep_grey(image):  # which a plain conversion would clip
        values = np.asarray(image)
        if pixel_range is None and image.mode not in ("I", "F"):
            image = Image.fromarray((values >> 8).astype(np.uint8))
        else:
            image = Image.fromarray(_to_bytes(values, pixel_range or _own_range(values)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _own_range(values: np.ndarray) -> PixelRange:
    """Return the least usual range that holds an image outside any set, or else its extremes."""
    finite = values[np.isfinite(values)].astype(float)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    tops = (1, 255, 2**16 - 1) if values.dtype.kind == "f" else (255, 2**16 - 1)
    if low >= 0 and high <= tops[-1]:
        return 0, next(top for top in tops if high <= top)
    return low, high


def _to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    low, high = pixel_range
    clipped = np.nan_to_num(values.astype(float), nan=low).clip(low, high)
    return ((clipped - low) / (high - low or 1) * 255).round().astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"This extractor takes images, not arrays of shape {array.shape}.")
    top = 1 if array.dtype.kind in "fb" else 255
    if array.dtype != np.uint8 and not (array.min() >= 0 and array.max() <= top):
        raise InputError(f"The pixels of an image of {array.dtype} must lie from 0 to {top}.")
    pixels = array if array.dtype == np.uint8 else (array * (255 / top)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
