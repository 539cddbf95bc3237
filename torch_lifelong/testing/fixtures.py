"""Small related tasks, and ways to compare learners, for the checks."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.task import Task
from torch_lifelong.learners import Learner

WIDTH = 8


def related_tasks(kind: Kind, n_tasks: int = 6, n_rows: int = 20, seed: int = 0) -> list[Task]:
    """Draw tasks whose weights share a mean and vary in two directions, all in one plane."""
    random = np.random.default_rng(seed)
    plane = np.linalg.qr(random.normal(size=(WIDTH, 2)))[0]
    centres = np.array([[1.0, -0.5, -0.5], [0.0, 0.9, -0.9]])
    tasks = []
    for index in range(n_tasks):
        x = random.normal(size=(n_rows, WIDTH))
        scores = x @ plane @ (centres + 0.4 * random.normal(size=(2, 3)))
        scores += 0.4 * random.normal(size=scores.shape)
        y = {"regression": scores[:, 0], "binary": scores[:, 0] > 0, "multiclass": scores.argmax(1)}
        if kind == "count":
            y[kind] = random.poisson(np.exp(scores[:, 0] / 2))
        classes = {"binary": (0, 1), "multiclass": (0, 1, 2)}
        tasks.append(Task(f"task {index}", x, y[kind] + 0, kind, classes.get(kind)))
    return tasks


def taught(learner: Learner[Any], tasks: Sequence[Task]) -> Learner[Any]:
    """Teach a learner the tasks, and return it."""
    for task in tasks:
        learner.learn(task)
    learner.consolidate()
    return learner


def saved(learner: Learner[Any]) -> dict[str, Tensor]:
    """Return a copy of the state that has been through a file."""
    buffer = io.BytesIO()
    torch.save(learner.state_dict(), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def expect(holds: Any, complaint: str) -> None:
    """Fail a check. Unlike ``assert``, this also works under ``python -O``."""
    if not holds:
        raise AssertionError(complaint)


def expect_same(left: dict[str, Tensor], right: dict[str, Tensor], complaint: str) -> None:
    """Fail unless two states are equal bit for bit."""
    expect(left.keys() == right.keys(), complaint)
    for key, value in left.items():
        expect(torch.equal(value, right[key]), f"{complaint} ({key})")


@contextmanager
def refused(what: str, naming: str = "") -> Iterator[None]:
    """Fail unless the block raises a ``ValueError`` or ``KeyError`` that holds ``naming``."""
    try:
        yield
    except (ValueError, KeyError) as error:
        expect(naming in str(error), f"the refusal of {what} does not name {naming!r}")
    else:
        raise AssertionError(f"{what} was not refused")


class NoDefaultDevice(TorchDispatchMode):
    """Fails on a tensor made on the default device, when that has been set to ``meta``."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, result)):
            stray = isinstance(leaf, Tensor) and leaf.is_meta
            expect(not stray, f"{func} met a tensor made on the default device")
        return result
