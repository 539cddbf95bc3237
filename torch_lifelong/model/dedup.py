"""Which rows of a table a model has already learned, and how it takes rows out again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist

from torch_lifelong.core.capabilities import DropsRows, Forgets
from torch_lifelong.core.learner import Learner
from torch_lifelong.data.dedup.hashing import matched, name_hashes, row_hashes
from torch_lifelong.data.dedup.keys import as_codes
from torch_lifelong.data.dedup.seen import KEY, VALUES, Digest, SeenRows
from torch_lifelong.data.dedup.surprisal import surprisal
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.parse.cells import row_name
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing
from torch_lifelong.notices import warn

# A network's features of one input may differ by this share between batches or devices.
ROUNDING = 1e-4


def digest(encoder: TableEncoder, rows: Table, *, values: bool = True) -> Digest:
    """Hash a table's rows. Without ``values``, only the task and the key are read."""
    tasks = name_hashes(rows.groups.names)[rows.groups.codes]
    keys = encoder.key.hashes(rows) if encoder.key else np.zeros_like(tasks)
    return Digest(rows.groups, tasks, keys, row_hashes(encoder.values(rows)) if values else keys)


def drops_rows(learner: Learner[Any]) -> bool:
    """Tell whether single rows can be taken out of a learner."""
    return learner.keeps_rows and isinstance(learner, DropsRows)


def unseen(
    seen: SeenRows, encoder: TableEncoder, learner: Learner[Any], rows: Table, is_widening: bool
) -> Table:
    """Leave out the rows that were learned with the same values, unless they fill a new column."""
    if encoder.key:
        return _unseen_by_key(seen, encoder, learner, rows, is_widening and encoder.has_key_column)
    if not seen.knows_any(rows.groups.names):
        return rows
    is_repeat, n_likely = seen.repeated(digest(encoder, rows), lambda: _surprisal(encoder, rows))
    if n_likely:
        warn(
            "possible_overlap",
            f"This table may overlap another, as {n_likely:,} or more of its rows equal earlier "
            "ones. That is not certain, so they are learned again. A model with data.key can tell.",
            count=n_likely,
        )
    return rows.without(is_repeat)


def warn_of_repeats(n_repeats: int, n_rows: int, *, has_key: bool) -> None:
    """Say how many of a table's rows were left out as repeats, if any were."""
    if not n_repeats:
        return
    cause = (
        "came in an earlier table, and are left out. To learn them again, set data.repeats=true "
        "(in Python, repeats=True)"
    )
    if has_key:
        cause = "come again under their key, and are skipped"
    warn("repeated_rows", f"{n_repeats:,} of {n_rows:,} rows {cause}.", count=n_repeats)


def require_dropping(learner: Learner[Any]) -> None:
    """Refuse a learner that cannot take rows out."""
    if not drops_rows(learner):
        raise InputError(_cannot("unlearn", learner))


def unlearn_keys(seen: SeenRows, encoder: TableEncoder, learner: Learner[Any], rows: Table) -> None:
    """Take out the rows that have these tasks and keys."""
    given = digest(encoder, rows, values=False)
    _refuse_unknown(rows, seen.by_key(given)[0], "task and key")
    drop_by_key(seen, learner, given)


def unlearn_values(
    seen: SeenRows, encoder: TableEncoder, learner: Learner[Any], rows: Table, x: np.ndarray
) -> None:
    """Take out one equal row for each of these rows, whose encoded features are ``x``."""
    assert isinstance(learner, DropsRows)
    y = encoder.target.read(rows).to_numpy()
    is_known, dropped = np.zeros(len(y), bool), {}
    for name, positions in rows.groups.rows().items():
        if name in learner:
            task, targets = learner.rows_of(name), y[positions]
            if task.classes:
                targets = pd.Index(task.classes, object).get_indexer(targets)
            features = x[positions]
            if learner.schema.extracted:
                features = _as_kept(features, task.x.numpy(force=True))
            given = row_hashes([*features.T, targets.astype(float)])
            kept = row_hashes([*task.x.numpy(force=True).T, task.y.double().numpy(force=True)])
            is_known[positions] = matched(given, kept)
            dropped[name] = torch.from_numpy(matched(kept, given)).to(task.x.device)
    _refuse_unknown(rows, is_known, "task and values")
    seen.remove(digest(encoder, rows), VALUES)
    learner.drop_rows(dropped)
    if encoder.target.likelihood.per_class and not encoder.target.classes:
        _drop_empty_classes(learner, [name for name in dropped if name in learner])


def _drop_empty_classes(learner: Learner[Any], names: Sequence[str]) -> None:
    """Learn tasks again without the classes that have lost all their rows."""
    assert isinstance(learner, DropsRows) and isinstance(learner, Forgets)  # noqa: PT018
    tasks = [t for t in map(learner.rows_of, names) if len(t.y.unique()) < len(t.classes)]
    if not tasks:
        return
    learner.forget(*(task.name for task in tasks))
    for task in tasks:
        kept, y = task.y.unique(return_inverse=True)
        learner.learn(task.replace(y=y, classes=tuple(task.classes[at] for at in kept.tolist())))


def _as_kept(features: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Put a kept row in place of each row that differs from it only by a network's rounding."""
    nearest = kept[cdist(features, kept).argmin(1)]
    is_same = np.abs(features - nearest).max(1) <= ROUNDING * np.abs(nearest).max(1)
    return np.where(is_same[:, None], nearest, features)


def drop_by_key(seen: SeenRows, learner: Learner[Any], given: Digest) -> None:
    """Take out the rows that have these tasks and keys, all of which must be known."""
    assert isinstance(learner, DropsRows)
    dropped = {}
    for name, positions in given.groups.rows().items():
        codes = learner.schema.column("key", learner.rows_of(name).x)
        dropped[name] = torch.isin(codes, codes.new_tensor(as_codes(given.keys[positions])))
    if dropped:
        seen.remove(given, KEY)
        learner.drop_rows(dropped)


def _surprisal(encoder: TableEncoder, rows: Table) -> np.ndarray:
    """Estimate how unlikely it is, in nats, that each row equals an earlier one by chance."""
    columns = encoder.values(rows)
    target = columns.pop(len(encoder.hashed))
    times = (
        values
        for values, feature in zip(columns, encoder.hashed, strict=False)
        if feature.name == encoder.time or feature.type == "date"
    )
    return surprisal(rows.names.to_numpy(object), columns, target, next(times, None))


def _unseen_by_key(
    seen: SeenRows, encoder: TableEncoder, learner: Learner[Any], rows: Table, is_widening: bool
) -> Table:
    given = digest(encoder, rows)
    is_known, is_unchanged = seen.by_key(given)
    left_out = is_unchanged & (not is_widening)
    if (changed := is_known & ~left_out).any():
        count, first = _count_and_first(rows, changed)
        change = f"The values under a known key have changed in {count} (first: {first})"
        if not (drops_rows(learner) and encoder.has_key_column):
            raise InputError(f"{change}, but {_cannot('replace', learner)}")
        warn("replaced_rows", f"{change}. They replace the earlier ones.", count=int(changed.sum()))
    if (moved := seen.elsewhere(given) & ~is_known).any():
        count, first = _count_and_first(rows, moved)
        warn(
            "moved_rows",
            f"The model has learned {count} under another task (first: {first}). A key holds "
            "within a task, so they are taken as new. To move them, unlearn the old ones.",
            count=int(moved.sum()),
        )
    if seen.n_tables and not is_known.all():
        is_repeat, n_likely = seen.repeated(
            given.select(~is_known), lambda: _surprisal(encoder, rows)[~is_known]
        )
        if n_equal := n_likely + int(is_repeat.sum()):
            warn(
                "equal_rows_under_new_keys",
                f"Rows under new keys equal known ones ({n_equal:,}), and are learned as new. Are "
                "the keys spelt another way, as 7 for 007?",
                count=n_equal,
            )
    return rows.without(left_out)


def _refuse_unknown(rows: Table, is_known: np.ndarray, identity: str) -> None:
    if not is_known.all():
        unknown = listing(map(row_name, rows.rows.index[~is_known]), 3).replace("'", "")
        raise InputError(
            f"The model holds no row with the {identity} of {unknown}. Nothing is unlearned."
        )


def _count_and_first(rows: Table, marked: np.ndarray) -> tuple[str, str]:
    count = "1 row" if marked.sum() == 1 else f"{marked.sum():,} rows"
    return count, row_name(rows.rows.index[marked][0])


def _cannot(verb: str, learner: Learner[Any]) -> str:
    rows = "rows here" if isinstance(learner, DropsRows) else "rows"
    where = "on a table of numbers or two classes and with no extractor"
    if verb == "unlearn":
        where = "unless the target is multiclass and the features are few"
    return (
        f"{type(learner).__name__} cannot {verb} {rows}. Only auto can, {where}. Forget the whole "
        "task, and learn it again."
    )
