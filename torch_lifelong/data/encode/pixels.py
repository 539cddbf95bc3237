"""The one scale at which a set's images of 16 bits or floats become bytes."""

import math

import numpy as np

from torch_lifelong.core.images import PixelRange, deep_values
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.errors import InputError

# An image does not set the scale if it would squeeze a typical one by more than this factor.
MOST_SQUEEZE = 16
# The values by which rasters mark a pixel that has no data, besides the ends of float32.
NO_DATA = (-9999, -32768)
N_CHECKED = 5  # A later table's scale is judged by this many of its images.


def range_of(images: Inputs) -> PixelRange | None:
    """Return the values that become black and white, or ``None`` if all images have 8 bits.

    The range runs from 0 to the top of the fewest bits that hold the values, such as 4,095 for a
    12-bit camera. Values that are negative or far from 0 get their own range, with a margin.
    """
    ends, is_whole = [], True
    for values in map(deep_values, images):
        if values is not None and len(measured := _measured(values)):
            ends.append(_ends(measured))
            is_whole &= values.dtype.kind != "f"
    if not ends:
        return None
    lows, highs = np.array(ends).T
    usual_low = np.quantile(lows, 0.1, method="higher")
    usual_high = np.quantile(highs, 0.9, method="lower")
    reach = MOST_SQUEEZE * (usual_high - usual_low) or math.inf
    low = float(lows[lows >= usual_high - reach].min())
    high = float(highs[highs <= usual_low + reach].max())
    span = high - low
    if span and (low < 0 or span < high / 8):
        return low - span / 8, high + span / 8
    if high <= 0:
        return high, high + 1
    if is_whole or high > 128:
        return 0.0, 2.0 ** math.ceil(math.log2(high + 1)) - 1
    return 0.0, 2.0 ** math.ceil(math.log2(high))


def refuse_other_scale(images: Inputs, column: str) -> None:
    """Refuse images that lie so far outside their range that they would be nearly blank."""
    if images.pixel_range is None or not len(images):
        return
    low, high = images.pixel_range
    checked = images[np.unique(np.linspace(0, len(images) - 1, N_CHECKED).astype(int))]
    deep = [_measured(values) for values in map(deep_values, checked) if values is not None]
    # An image of one value, such as a saturated frame, has nothing to lose.
    varied = [values for values in deep if len(values) and values.min() < values.max()]
    outside = [values for values in varied if ((values < low) | (values > high)).mean() > 0.75]
    if len(outside) > len(checked) / 2:
        raise InputError(
            f"The images in {column!r} have values from {outside[0].min():g} to "
            f"{outside[0].max():g}, but the model reads {low:g} as black and {high:g} as white, as "
            "its first images showed. Convert them to that scale, or train a new model on all "
            "the images."
        )


def _measured(values: np.ndarray) -> np.ndarray:
    """Return the values of the pixels that have data."""
    if values.dtype.kind == "u":
        return values.ravel()
    return values[(np.abs(values) < 1e30) & ~np.isin(values, NO_DATA)]


def _ends(values: np.ndarray) -> tuple[float, float]:
    """Return an image's least and greatest value, apart from a few dead or hot pixels."""
    n_spared = min(max(len(values) // 10_000, 3), len(values) // 50)
    ranks = [n_spared, len(values) - 1 - n_spared]
    low, high = np.partition(values, ranks)[ranks].tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))
