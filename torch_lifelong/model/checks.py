"""What a model finds out about a table before it learns from it."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from torch_lifelong.core.state.task_map import Json, TaskMap
from torch_lifelong.core.task import Task
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.roles import Columns
from torch_lifelong.data.parse.cells import plain_name
from torch_lifelong.data.table import Table, source_of
from torch_lifelong.errors import listing
from torch_lifelong.learners import Learner, Records
from torch_lifelong.notices import warn
from torch_lifelong.utils.limits import Limits

# A table within these sizes is quickly parsed, which shows exactly which columns are features.
QUICK_COLUMNS, QUICK_CELLS = 300, 10**6


def check_shape(
    limits: Limits, columns: Columns, encoder: TableEncoder | None, frame: pd.DataFrame
) -> None:
    """Refuse a table that is plainly beyond the limits, before any of its cells is parsed."""
    others = {*columns.task_columns, *columns.key, *columns.ignore, columns.target, columns.input}
    others |= {*source_of(frame).extras, *(encoder.left_out if encoder else ())}
    n_features = frame.shape[1] - len(others - {None})
    if columns.features is not None:
        n_features = len(columns.features)
    if n_features > QUICK_COLUMNS:
        limits.check("features", n_features, "The table makes {} features")
    if n_features * len(frame) > QUICK_CELLS:
        what = "The encoded rows would take about {} GB"
        limits.check("memory_gb", 16e-9 * n_features * len(frame), what)


def could_exceed_memory(limits: Limits, n_rows: int) -> bool:
    """Tell whether an extractor's width should be found from one row, before it runs on all."""
    return 24e-9 * n_rows * limits.features > limits.memory_gb


def check_size(
    limits: Limits, learner: Learner[Any], encoder: TableEncoder, table: Table, n_features: int = 0
) -> None:
    """Refuse a table that is beyond the limits. ``n_features`` counts an extractor's too."""
    limits.check("features", len(encoder.names), "The table makes {} features")
    n_features, columns, names = n_features or len(encoder.names), 1, table.names
    if encoder.target.likelihood.per_class:
        labels = table.column(encoder.target.name).text
        known = map(str, learner.classes(None)) if learner.names else ()
        n_labels = len({*labels.unique(), *known})
        limits.check("classes", n_labels, "The model would have {} classes")
        shared = encoder.target.classes or not learner.needs_names
        columns = n_labels if shared else int(labels.groupby(names.to_numpy()).nunique().max())
    sizes = table.groups.sizes
    heights = sizes if learner.keeps_rows else sizes.clip(max=n_features + 2)
    numbers = 2 * len(table) * n_features + int(sizes.max()) * columns
    numbers += int(heights.sum()) * (n_features + columns)
    numbers += learner.shared_size(n_features, columns)
    held = sum(each.nbytes for each in learner.modules() if isinstance(each, Records))
    what = "The encoded rows and the model would take about {} GB"
    limits.check("memory_gb", (8 * numbers + held) / 1e9, what)


class Spellings:
    """Finds the known task whose name differs from a new one only in case, spacing or zeros.

    Attributes:
        names: The known names by their bare form, for those that differ from it.
        n_read: How many of the learner's names have been looked at.
    """

    def __init__(self) -> None:
        self.names: TaskMap[str] = TaskMap(Json())
        self.n_read = 0

    def catch_up(self, learner: Learner[Any]) -> None:
        """Add the tasks that were learned since the last call."""
        pairs = ((_bare(name), name) for name in learner.names[self.n_read :])
        self.names.put((bare, name) for bare, name in pairs if bare != name)
        self.n_read = len(learner.names)

    def twins(self, learner: Learner[Any], names: Sequence[str]) -> dict[str, str]:
        """Map each name that is new, but has the same bare form as a known one, to that one."""
        self.catch_up(learner)
        new = [name for name, known in zip(names, learner.knows(names), strict=True) if not known]
        bare = list(map(_bare, new))
        matches = zip(new, bare, learner.knows(bare), self.names.lookup(bare), strict=True)
        return {
            name: form if is_known else self.names[form]
            for name, form, is_known, other in matches
            if is_known or other is not None
        }


def warn_of_novelties(
    learner: Learner[Any],
    spellings: Spellings,
    encoder: TableEncoder,
    tasks: Sequence[Task],
    names: Sequence[str],
) -> None:
    """Point out new names and classes that may be typing mistakes."""
    if not learner.names:
        return
    if twins := spellings.twins(learner, names):
        message = "These differ from known tasks only in case, spacing or leading zeros"
        warn("similar_task_names", f"{message}, and are taken as new: {listing(twins)}.")
    if encoder.target.classes and encoder.target.likelihood.per_class and learner.needs_names:
        labels = {label for task in tasks for label in task.classes}
        if added := sorted(labels - set(learner.classes(None)), key=str):
            message = "are new classes"
            if not learner.shares_classes:
                message += ". A known task predicts them only after it learns more rows"
            warn("new_classes", f"{listing(added)} {message}.")


def _bare(name: str) -> str:
    return plain_name(name).lstrip("0")
