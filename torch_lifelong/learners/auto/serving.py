"""The ensemble with its tasks' posteriors solved in advance, for serving and export."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map, tree_map_only

from torch_lifelong.core.predictor import Asked
from torch_lifelong.learners.auto.cache import CACHED_BYTES
from torch_lifelong.learners.auto.classes import UNFITTED_CHANCE, Fitted, ensembles_of
from torch_lifelong.learners.auto.ensemble import Ensemble
from torch_lifelong.learners.auto.one_row import OneRow, as_arrays
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.auto.solving import size_of, solve_joined

ROWS_FACTOR = 2  # A batch is held as its rows if its posteriors take this many times their size.


class _Rows(NamedTuple):
    """The rows of a batch of tasks, one task after another, and each task's number of them."""

    rows: TaskRows
    sizes: list[int]


class SolvedTasks:
    """Fixed tasks, in batches. Each is held as its posteriors, or as its rows if they are smaller.

    Up to ``CACHED_BYTES`` of the latter are also solved in memory, and again after unpickling.
    """

    def __init__(self, ensemble: Fitted, tasks: Sequence[TaskRows]) -> None:
        self.ensemble = ensemble = tree_map_only(Tensor, Tensor.cpu, ensemble)
        tasks = tree_map_only(Tensor, Tensor.cpu, list(tasks))
        self.batches: list[Any] = []
        self.places = np.zeros((len(tasks), 2), np.int32)  # each task's batch, and its place there
        self._prepare()
        sizes = [len(task.y) for task in tasks]
        solved = solve_joined(ensemble, TaskRows.join(tasks), sizes) if tasks else ()
        for index, (members, posteriors, places) in enumerate(solved):
            self.places[members] = [(index, place) for place in places]
            rows = TaskRows.join([tasks[task] for task in members])
            is_small = size_of(posteriors) < ROWS_FACTOR * size_of(rows)
            held = posteriors if is_small else _Rows(rows, [sizes[task] for task in members])
            self.batches.append(held)
            self._keep(index, posteriors)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()
        for index, batch in enumerate(self.batches):
            if self._n_bytes < CACHED_BYTES or not isinstance(batch, _Rows):
                self._keep(index, self._posteriors(batch))

    def row(self, task: int, x: np.ndarray, asked: Asked) -> np.ndarray:
        """Return one row's mean with what is asked, or each class's probability."""
        x, heads, place = np.ascontiguousarray(x), None, 0
        if task < len(self.places):
            index, place = self.places[task].tolist()
            if (heads := self._arrays.get(index)) is None:
                rows, sizes = self.batches[index]
                alone = _Rows(rows.split(sizes)[place], [sizes[place]])
                heads, place = as_arrays(self._posteriors(alone)), 0
        if isinstance(self.ensemble, Ensemble):
            return np.array(self._parts[0].predict(x, heads, place, asked))
        by_class = heads.by_class if heads else [None] * len(self._parts)
        chances = np.full(self.ensemble.n_classes, UNFITTED_CHANCE)
        for at, (part, part_heads) in enumerate(zip(self._parts, by_class, strict=True)):
            (chances[at],) = part.predict(x, part_heads, place, asked)
        return chances / chances.sum()

    def program(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that looks up each row's posterior, and predicts a batch of one."""
        ensemble, n_known, table = self.ensemble, len(self.places), None
        if n_known:
            order = torch.from_numpy(np.lexsort(self.places.T[::-1]).argsort())
            by_batch = map(self._posteriors, self.batches)
            table = tree_map(lambda *parts: _joined(parts)[order], *by_batch)

        def predict(tasks: Tensor, x: Tensor) -> Tensor:
            new = ensemble.predict(x[None], None, Asked())[0]
            if table is None:
                return new
            known = tasks.clamp_max(n_known - 1)
            solved = tree_map(lambda part: part[known], table)
            means = ensemble.predict(x[:, None], solved, Asked())[:, 0]
            return means.where((tasks < n_known).view(-1, *[1] * (new.ndim - 1)), new)

        return predict

    def _prepare(self) -> None:
        ensembles = ensembles_of(self.ensemble)
        self._parts, self._n_bytes = list(map(OneRow, ensembles)), 0
        self._arrays: dict[int, Any] = {}
        # The kernels are loaded, or compiled, now and not in the first request.
        self.row(len(self.places), np.ones(ensembles[0].basis.outlier_bounds.shape[1]), Asked())

    def _keep(self, index: int, posteriors: Any) -> None:
        if isinstance(self.batches[index], _Rows):
            if self._n_bytes >= CACHED_BYTES:
                return
            self._n_bytes += size_of(posteriors)
        self._arrays[index] = as_arrays(posteriors)

    def _posteriors(self, batch: Any) -> Any:
        """Return a batch's posteriors. Its tasks are by falling size, so they stay one batch."""
        if not isinstance(batch, _Rows):
            return batch
        with torch.no_grad():
            (solved,) = solve_joined(self.ensemble, *batch)
        return solved.posteriors


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate one tensor of all batches' posteriors, padding lower ranks with zeros."""
    rank = max(part.shape[1] for part in parts)
    return torch.cat([pad(p, (0, 0, 0, rank - p.shape[1])) if p.ndim == 3 else p for p in parts])
