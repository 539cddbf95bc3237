"""The column of a table that holds images, texts or arrays for an extractor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image

from torch_lifelong.errors import InputError
from torch_lifelong.tasks import cells
from torch_lifelong.tasks.inputs import Inputs, names_an_image


@dataclass(frozen=True)
class InputColumn:
    """That column, as its training rows showed it. ``shape`` and ``dtype`` are of an array."""

    name: str
    type: Literal["image", "text", "array"]
    shape: tuple[int, ...] = ()
    dtype: str = ""

    @classmethod
    def fit(cls, column: pd.Series) -> "InputColumn":
        """Take text for the paths of images if most of it ends as their names do."""
        name, first = str(column.name), next(iter(Inputs(column.dropna())), "")
        if isinstance(first, Path | Image.Image):
            return cls(name, "image")
        if not isinstance(first, str) and np.ndim(first):
            return cls(name, "array", tuple(np.shape(first)), np.asarray(first).dtype.name)
        text = cells.texts(column)
        return cls(name, "image" if text[text != ""].map(names_an_image).mean() > 0.5 else "text")

    def read(self, table: pd.DataFrame) -> Inputs:
        """Return the inputs. A relative path starts from the folder of the table's file."""
        column = cells.find_column(table, self.name)
        if self.type == "text":
            return Inputs(column.astype("string").fillna("").str.strip())
        shared = table.attrs.get("folder", "")
        items = []
        for row, item in column.items():
            if item is None or item is pd.NA or (isinstance(item, str | float) and _blank(item)):
                raise InputError(
                    f"Column {self.name!r}, {cells.row_name(row)}: there is no {self.type}."
                )
            folder = Path(row[0]).parent if shared is None else Path(shared)
            is_path = isinstance(item, str | Path)
            items.append(folder / Path(str(item).strip()).expanduser() if is_path else item)
        return Inputs(items)


def _blank(item: str | float) -> bool:
    return isinstance(item, float) or not item.strip()
