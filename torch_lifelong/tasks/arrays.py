"""Arrays as a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputError
from torch_lifelong.tasks.inputs import is_raw


def from_arrays(arrays: Mapping[str, Any], *, raw: bool = False) -> pd.DataFrame:
    """Turn ``x`` ``(n, ...)``, ``y`` and ``task`` into the columns ``x0, x1, ..., y, task``.

    With ``raw``, images and texts stay whole, in the one column ``x``.
    """
    if "x" not in arrays:
        raise InputError(f"The arrays must include 'x'; there are {list(arrays)}.")
    x = arrays["x"]
    if raw and is_raw(x):
        table = pd.DataFrame({"x": np.fromiter(x, dtype=object)})
        table.attrs["input"] = "x"
    else:
        x = np.atleast_1d(np.asarray(x))
        table = pd.DataFrame(x.reshape(len(x), int(np.prod(x.shape[1:])))).add_prefix("x")
        table.attrs["array_width"] = table.shape[1]
    for name in ("y", "task"):
        if name in arrays:
            values = np.asarray(arrays[name])
            if values.shape not in ((len(x),), (len(x), 1)):
                raise InputError(f"{name!r} has shape {values.shape}, but 'x' has {len(x)} rows.")
            values = values.reshape(-1)
            table[name] = np.char.decode(values) if values.dtype.kind == "S" else values
    return table
