"""Solving many tasks' heads from their kept rows, and predicting with them, batch by batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.predictor import Asked, BatchPredictor, OneModel
from torch_lifelong.learners.auto.classes import Fitted
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.numerics.batches import batches

HEAD_ROWS = 8192  # The most rows of its task from which a head is solved.
CHUNK = 2048  # The number of rows that are predicted at a time, which bounds the memory.


def solve(ensemble: Fitted, tasks: Sequence[TaskRows]) -> Iterator[tuple[list[int], Any]]:
    """Group the tasks into batches, and yield each batch's positions and posteriors."""
    tasks = [task.thinned(ensemble.schema, HEAD_ROWS) for task in tasks]
    rows = TaskRows.join(tasks)
    for batch in batches([len(task.y) for task in tasks], rows.y.device):
        yield batch.tasks.tolist(), ensemble.solve(rows.select(batch.rows), batch.real)


def predictor(ensemble: Fitted, tasks: Sequence[TaskRows]) -> BatchPredictor:
    """Return the predictor of some tasks. Only a single task's heads are solved in advance."""
    if len(tasks) == 1:
        posteriors = next(solve(ensemble, tasks))[1]
        return OneModel(partial(predict_task, ensemble, posteriors, Asked()))
    return lambda x, sizes: torch.cat(
        solve_and_predict(ensemble, tasks, x.split(list(sizes)), Asked())
    )


def predict_task(ensemble: Fitted, posteriors: Any, asked: Asked, x: Tensor) -> Tensor:
    """Predict the rows ``(n, d)`` of one task, or of new tasks if ``posteriors`` is ``None``."""
    parts = [x] if torch.compiler.is_exporting() else x.split(CHUNK)
    return torch.cat([ensemble.predict(part[None], posteriors, asked)[0] for part in parts])


def solve_and_predict(
    ensemble: Fitted, tasks: Sequence[TaskRows], xs: Sequence[Tensor], asked: Asked
) -> list[Tensor]:
    """Solve the tasks and predict their rows ``xs``, holding one batch of posteriors at a time."""
    predictions: dict[int, Tensor] = {}
    for indices, posteriors in solve(ensemble, tasks):
        sizes = [len(xs[index]) for index in indices]
        x = torch.cat([xs[index] for index in indices])
        for batch in batches(sizes, x.device, CHUNK):
            positions = batch.tasks.tolist()
            heads = posteriors.select(positions)
            parts = [ensemble.predict(x[rows], heads, asked) for rows in batch.rows.split(CHUNK, 1)]
            for position, values in zip(positions, torch.cat(parts, 1), strict=True):
                predictions[indices[position]] = values[: sizes[position]]
    return [predictions[index] for index in range(len(xs))]
