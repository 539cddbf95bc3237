"""Which rows of a table belong to which task."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Groups:
    """The distinct names in order of first appearance, and each row's position among them."""

    names: list[Any]
    codes: np.ndarray

    @classmethod
    def of(cls, names: pd.Series) -> Self:
        """Group rows by their names."""
        codes, distinct = names.array.factorize()
        return cls(distinct.tolist(), codes)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows' positions, group after group."""
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of rows in each group."""
        return np.bincount(self.codes, minlength=len(self.names))

    @property
    def starts(self) -> np.ndarray:
        """Where each group begins in ``order``."""
        return self.sizes.cumsum() - self.sizes

    def rows(self) -> dict[str, np.ndarray]:
        """Return the positions of each name's rows."""
        return dict(zip(self.names, np.split(self.order, self.starts[1:]), strict=False))

    def select(self, rows: np.ndarray) -> Self:
        """Return the groups of only the marked rows."""
        codes, kept = pd.factorize(self.codes[rows])
        return type(self)([self.names[index] for index in kept], codes)
