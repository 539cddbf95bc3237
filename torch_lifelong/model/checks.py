"""What a model finds out about a table before it learns from it."""

from collections.abc import Sequence
from typing import Any

from torch_lifelong.core.task import Task
from torch_lifelong.data import parsing
from torch_lifelong.data.encoder import TableEncoder
from torch_lifelong.data.table import Table
from torch_lifelong.errors import listing, warn
from torch_lifelong.learners import Learner, Records
from torch_lifelong.utils.limits import Limits


def check_size(
    limits: Limits, learner: Learner[Any], encoder: TableEncoder, table: Table, n_features: int = 0
) -> None:
    """Refuse a table that is beyond the limits. ``n_features`` is of any extractor's features."""
    limits.check("features", len(encoder.names), "The table makes {} features")
    n_features, columns, names = n_features or len(encoder.names), 1, table.names
    if encoder.target.likelihood.per_class:
        labels = table.column(encoder.target.name).text
        known = map(str, learner.classes(None)) if learner.names else ()
        n_labels = len({*labels.unique(), *known})
        limits.check("classes", n_labels, "The model would have {} classes")
        shared = encoder.target.classes or not learner.needs_names
        columns = n_labels if shared else int(labels.groupby(names.to_numpy()).nunique().max())
    sizes = names.value_counts().to_numpy()
    heights = sizes if learner.keeps_rows else sizes.clip(max=n_features + 2)
    numbers = 2 * len(table) * n_features + int(sizes.max()) * columns
    numbers += int(heights.sum()) * (n_features + columns)
    numbers += learner.shared_size(n_features, columns)
    held = sum(each.nbytes for each in learner.modules() if isinstance(each, Records))
    what = "The encoded rows and the model would take about {} GB"
    limits.check("memory_gb", (8 * numbers + held) / 1e9, what)


def warn_of_novelties(learner: Learner[Any], encoder: TableEncoder, tasks: Sequence[Task]) -> None:
    """Point out new names and classes that may be slips."""
    if not learner.names:
        return
    if new := [task.name for task in tasks if task.name not in learner]:
        known = set(map(_bare, learner.names))
        if twins := [name for name in new if _bare(name) in known]:
            message = "These differ from known tasks only in case, spacing or leading zeros"
            warn(f"{message}, and are taken as new: {listing(twins)}.")
    if encoder.target.classes:
        labels = {label for task in tasks for label in task.classes}
        if added := sorted(labels - set(learner.classes(None)), key=str):
            message = "are new classes, which a task can predict once it has had further rows"
            warn(f"{listing(added)} {message}.")


def _bare(name: str) -> str:
    return parsing.plain_name(name).lstrip("0")
