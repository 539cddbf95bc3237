"""Synthetic streams of tasks, whose true dictionary and codes are known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.core.task import Task
from torch_lifelong.data.sources import from_arrays
from torch_lifelong.errors import require, require_choice, require_count, require_positive


@dataclass(frozen=True)
class Stream:
    """Regression tasks with ``y = x @ atoms @ code + noise``."""

    x: np.ndarray  # (tasks, n, d)
    y: np.ndarray  # (tasks, n)
    atoms: np.ndarray  # (d, k)
    codes: np.ndarray  # (tasks, k)

    @classmethod
    def draw(
        cls, x: np.ndarray, codes: np.ndarray, noise: float, random: np.random.Generator
    ) -> "Stream":
        """Draw atoms on the unit sphere, and the targets that they give."""
        require_positive("noise", noise, or_zero=True)
        atoms = random.normal(size=(x.shape[-1], codes.shape[-1]))
        atoms /= np.linalg.norm(atoms, axis=0)
        y = np.einsum("tnd,td->tn", x, codes @ atoms.T) + noise * random.normal(size=x.shape[:2])
        return cls(x, y, atoms, codes)

    def tasks(self) -> list[Task]:
        """Return the tasks, named ``"0"``, ``"1"`` and so on."""
        return [Task(str(t), x, y) for t, (x, y) in enumerate(zip(self.x, self.y, strict=True))]

    def table(self) -> pd.DataFrame:
        """Return the rows, with the columns ``x0, x1, ..., y, task``."""
        n_tasks, n_rows, width = self.x.shape
        task = np.arange(n_tasks).repeat(n_rows)
        return from_arrays({"x": self.x.reshape(-1, width), "y": self.y.ravel(), "task": task})


def dictionary(
    *,
    n_tasks: int = 150,
    n_rows: int = 100,
    n_features: int = 5,
    n_components: int = 2,
    noise: float = 0.1,
    seed: int = 0,
) -> Stream:
    """Simulate as Alquier, Mai and Pontil (2017) do: inputs and codes uniform on [-1, 1]."""
    random = _checked_rng(seed, n_tasks, n_rows, n_features, n_components)
    x = random.uniform(-1, 1, (n_tasks, n_rows, n_features))
    return Stream.draw(x, random.uniform(-1, 1, (n_tasks, n_components)), noise, random)


def sparse(
    *,
    n_tasks: int = 200,
    n_rows: int = 10,
    n_features: int = 20,
    n_components: int = 10,
    n_active: int = 2,
    noise: float = 0.1,
    seed: int = 0,
) -> Stream:
    """Simulate after Maurer, Pontil and Romera-Paredes (2013).

    Inputs lie on the unit sphere, and each code has a few active atoms and an l1 norm of 10.
    """
    random = _checked_rng(seed, n_tasks, n_rows, n_features, n_components)
    require_count("n_active", n_active)
    require(n_active <= n_components, "n_active", n_active, "at most n_components")
    x = random.normal(size=(n_tasks, n_rows, n_features))
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    active = random.random((n_tasks, n_components)).argsort(1) < n_active
    codes = random.normal(size=active.shape) * active
    return Stream.draw(x, 10 * codes / np.abs(codes).sum(1, keepdims=True), noise, random)


def clustered(
    *,
    n_tasks: int = 60,
    n_rows: int = 60,
    n_features: int = 30,
    n_components: int = 5,
    noise: float = 0.1,
    seed: int = 0,
) -> Stream:
    """Simulate equally likely clusters: each task is one atom, times a size from 0.5 to 1.5."""
    random = _checked_rng(seed, n_tasks, n_rows, n_features, n_components)
    codes = np.eye(n_components)[random.integers(n_components, size=n_tasks)]
    codes *= random.uniform(0.5, 1.5, (n_tasks, 1))
    return Stream.draw(random.normal(size=(n_tasks, n_rows, n_features)), codes, noise, random)


def related(
    *,
    n_tasks: int = 80,
    n_rows: int = 200,
    n_features: int = 10,
    n_components: int = 2,
    noise: float = 0.1,
    seed: int = 0,
) -> Stream:
    """Simulate tasks about a common mean: inputs are standard normal, and codes ``N(1/2, 1/4)``."""
    random = _checked_rng(seed, n_tasks, n_rows, n_features, n_components)
    codes = (1 + random.normal(size=(n_tasks, n_components))) / 2
    return Stream.draw(random.normal(size=(n_tasks, n_rows, n_features)), codes, noise, random)


def irregular(
    *,
    trouble: str = "corrupted",
    n_tasks: int = 100,
    n_rows: int = 30,
    n_features: int = 10,
    n_components: int = 2,
    noise: float = 0.3,
    seed: int = 0,
) -> Stream:
    """Simulate a stream on which sharing can hurt. Apart from the ``trouble``, codes are Gaussian.

    ``"unrelated"``: each task has an atom of its own, and a size that varies tenfold either way.
    ``"changing"``: the second half of the tasks use other atoms than the first.
    ``"corrupted"``: one task in ten has an atom of its own, and ten times the size and noise.
    """
    random = _checked_rng(seed, n_tasks, n_rows, n_features, n_components)
    require_choice("trouble", trouble, ("unrelated", "changing", "corrupted"))
    x = random.normal(size=(n_tasks, n_rows, n_features))
    shared = 1 + random.normal(size=(n_tasks, n_components)) / 2
    sizes = np.ones((n_tasks, 1))
    if trouble == "unrelated":
        codes, sizes = np.eye(n_tasks), 10 ** random.uniform(-1, 1, (n_tasks, 1))
    elif trouble == "changing":
        late = np.arange(n_tasks)[:, None] >= n_tasks / 2
        codes = np.hstack([shared * ~late, shared * late])
    else:
        bad = random.permutation(n_tasks) < n_tasks / 10
        codes, sizes[bad] = np.hstack([shared * ~bad[:, None], np.eye(n_tasks)[:, bad]]), 10
    stream = Stream.draw(x, codes, noise, random)
    return Stream(x, stream.y * sizes, stream.atoms, codes * sizes)


def generated_table(generator: Callable[..., Stream], **settings: Any) -> pd.DataFrame:
    """Call one of this module's generators, and return its stream as a table."""
    return generator(**settings).table()


def _checked_rng(seed: int, *sizes: int) -> np.random.Generator:
    require_count("seed", seed, least=0)
    for name, size in zip(("n_tasks", "n_rows", "n_features", "n_components"), sizes, strict=True):
        require_count(name, size)
    return np.random.default_rng(seed)
