"""What a model finds out about a table before it learns from it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputWarning, listing, require
from torch_lifelong.learners import Learner, Records
from torch_lifelong.limits import Limits
from torch_lifelong.tasks import cells
from torch_lifelong.tasks.dates import ORDERS, looks_like_dates, shown_order
from torch_lifelong.tasks.encoding import Columns, Encoding, rows_by_name
from torch_lifelong.tasks.task import Task

_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}


def notation_of(
    rows: pd.DataFrame,
    columns: Columns,
    known: Encoding | None,
    decimal: str | None,
    dates: str | None,
) -> cells.Notation:
    """Take the user's word, or else what the columns in use show, or else what training did."""
    require(decimal in (None, *_MARKS), "decimal", decimal, "'point' or 'comma'")
    require(dates in (None, *ORDERS), "dates", dates, f"one of {listing(ORDERS)}")
    texts = [column for _, column in rows.items() if column.dtype.kind == "O"]
    texts = [each for each in texts if each.name not in (rows.attrs.get("input"), columns.input)]
    wanted = [each.name for each in known.features] if known else columns.features
    names = {cells.plain_name(each) for each in (rows.columns if wanted is None else wanted)}
    names -= set(map(cells.plain_name, (columns.task, *columns.ignore, *columns.categorical)))
    names.add(cells.plain_name(columns.target))
    used = [each for each in texts if cells.plain_name(each.name) in names]
    mark = _MARKS[decimal] if decimal else cells.shown_decimal(used) or (known and known.decimal)
    if not mark and rows.attrs.get("separator") == ";":  # as where the comma is the decimal mark
        for each in used:
            cells.refuse_grouped(each)
    orders = {shown_order(each) for each in texts if looks_like_dates(each.head(200))} - {None}
    return cells.Notation(mark or None, dates or (orders.pop() if len(orders) == 1 else None))


def aliases(names: pd.Series, learner: Learner[Any]) -> dict[str, str]:
    """Match names such as ``7`` and ``7.0`` to the spelling that a learner knows."""
    new = {name for name in names.unique() if name not in learner}
    others = {name: name[:-2] if name.endswith(".0") else f"{name}.0" for name in new}
    present = set(names.unique()) - new
    return {a: b for a, b in others.items() if b in learner and b not in present}


def overlaps(rows: pd.DataFrame) -> np.ndarray:
    """Mark the rows of a file that holds all of an earlier file's, or that lies within one."""
    seen = np.zeros(len(rows), bool)
    if rows.index.nlevels != 2 or "folder" not in rows.attrs:
        return seen
    hashes = pd.util.hash_pandas_object(rows, index=False).to_numpy()
    earlier: list[set[tuple[int, int]]] = []
    for places in rows_by_name(pd.Series(rows.index.get_level_values(0))).values():
        own = pd.Series(hashes[places])
        keys = list(zip(own.tolist(), own.groupby(own).cumcount().tolist(), strict=True))
        held = set(keys)
        again = set().union(*(each for each in earlier if each <= held or held <= each))
        seen[places] = [key in again for key in keys]
        earlier.append(held)
    return seen


def check_size(
    limits: Limits,
    learner: Learner[Any],
    encoding: Encoding,
    rows: pd.DataFrame,
    names: pd.Series,
    width: int | None = None,
) -> None:
    """Refuse a table that is beyond the limits. ``width`` is of any extractor's features."""
    limits.check("features", len(encoding.names), "The table makes {} features")
    width, columns = width or len(encoding.names), 1
    if encoding.target.kind == "multiclass":
        labels = cells.texts(cells.find_column(rows, encoding.target.name))
        known = map(str, learner.classes(None)) if learner.names else ()
        n_labels = len({*labels.unique(), *known})
        limits.check("classes", n_labels, "The model would have {} classes")
        shared = encoding.target.classes or not learner.needs_names
        columns = n_labels if shared else int(labels.groupby(names.to_numpy()).nunique().max())
    sizes = names.value_counts().to_numpy()
    heights = sizes if learner.keeps_rows else sizes.clip(max=width + 2)
    numbers = 2 * len(rows) * width + int(sizes.max()) * columns
    numbers += int(heights.sum()) * (width + columns) + learner.shared_size(width, columns)
    stores = (each for each in learner.modules() if isinstance(each, Records))
    held = sum(field.nbytes for each in stores for record in each.values() for field in record)
    what = "The encoded rows and the model would take about {} GB"
    limits.check("memory_gb", (8 * numbers + held) / 1e9, what)


def warn_of_novelties(learner: Learner[Any], encoding: Encoding, tasks: Sequence[Task]) -> None:
    """Point out new names and classes that may be slips."""
    if not learner.names:
        return
    if new := [task.name for task in tasks if task.name not in learner]:
        known = set(map(cells.plain_name, learner.names))
        if twins := [name for name in new if cells.plain_name(name) in known]:
            message = "These differ from known tasks only in case or spacing, and are taken as new"
            warnings.warn(f"{message}: {listing(twins)}.", InputWarning, stacklevel=3)
    if encoding.target.classes:
        labels = {label for task in tasks for label in task.classes}
        if added := sorted(labels - set(learner.classes(None)), key=str):
            message = "are new classes, which only the tasks that show them can predict"
            warnings.warn(f"{listing(added)} {message}.", InputWarning, stacklevel=3)
