"""Sources with no column names, as tables of ``x``, ``y`` and ``task``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset

from torch_lifelong.core.inputs import Example, Inputs, is_raw
from torch_lifelong.data.folders import read_folder
from torch_lifelong.data.table import source_of, with_source
from torch_lifelong.errors import InputError
from torch_lifelong.notices import warn

__all__ = ["from_arrays", "from_dataset", "packed", "read_folder", "unpacked"]


def from_dataset(dataset: Any) -> pd.DataFrame:
    """Turn items ``(input, label)`` or ``(input, label, task)`` into ``x``, ``y`` and ``task``.

    Each item is read once for its label. Its input is read again when it is needed.
    """
    streamed = isinstance(dataset, IterableDataset)
    items = dataset if streamed else (dataset[position] for position in range(len(dataset)))
    inputs, labels = [], []
    for position, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise InputError(f"Item {position} is not (input, label) or (input, label, task).")
        if any(np.size(value) != 1 for value in map(np.asarray, item[1:])):
            raise InputError(f"Item {position} must have a single label, and a single task.")
        inputs.append(item[0] if streamed else Example(dataset, position))
        labels.append([np.asarray(value).item() for value in item[1:]])
    if not inputs:
        raise InputError("The dataset has no items.")
    table = pd.DataFrame(dict(zip(("y", "task"), pair, strict=False)) for pair in labels)
    return with_source(table.assign(x=np.fromiter(inputs, dtype=object)), input="x")


def from_arrays(arrays: Mapping[str, Any], *, raw: bool = False) -> pd.DataFrame:
    """Turn ``x`` ``(n, ...)``, ``y`` and ``task`` into the columns ``x0, x1, ..., y, task``.

    With ``raw``, images and texts stay whole, in the one column ``x``.
    """
    if "x" not in arrays:
        raise InputError(f"The arrays must include 'x'; there are {list(arrays)}.")
    x = arrays["x"]
    if raw and is_raw(x):
        table = with_source(pd.DataFrame({"x": np.fromiter(x, dtype=object)}), input="x")
    else:
        x = np.atleast_1d(np.asarray(x))
        table = pd.DataFrame(x.reshape(len(x), int(np.prod(x.shape[1:])))).add_prefix("x")
        table = with_source(table, array_width=table.shape[1])
    extras = [name for name in arrays if name not in ("x", "y", "task", *table.columns)]
    for name in [*(key for key in ("y", "task") if key in arrays), *extras]:
        values = np.asarray(arrays[name])
        if values.shape in ((len(x),), (len(x), 1)):
            values = values.reshape(-1)
            table[name] = np.char.decode(values) if values.dtype.kind == "S" else values
        elif name in extras:
            warn(
                "misshapen_array",
                f"The array {name!r} lacks one value for each row, so it is left out.",
                column=name,
            )
        else:
            raise InputError(f"{name!r} has shape {values.shape}, but 'x' has {len(x)} rows.")
    return with_source(table, extras=tuple(name for name in extras if name in table))


def packed(table: pd.DataFrame, shape: tuple[int, ...], dtype: str) -> pd.DataFrame:
    """Turn the columns ``x0, x1, ...`` into one column of arrays, as a ``Dataset`` gives."""
    names = [f"x{index}" for index in range(source_of(table).array_width or 0)]
    if len(names) != np.prod(shape):
        raise InputError(f"'x' has {len(names)} columns, but the model learned the shape {shape}.")
    x = table[names].to_numpy().reshape(len(table), *shape)
    x = x.astype(dtype) if np.dtype(dtype).kind == "f" else x
    rest = table.drop(columns=names).assign(x=np.fromiter(x, dtype=object))
    return with_source(rest, array_width=None, input="x")


def unpacked(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the column of arrays ``x`` into the columns ``x0, x1, ...``."""
    columns = from_arrays({"x": np.stack([np.asarray(item) for item in Inputs(table["x"])])})
    joined = pd.concat([columns.set_axis(table.index), table.drop(columns="x")], axis=1)
    return with_source(joined, source_of(columns))
