"""Which rows of a table a model has already learned, and how it takes rows out again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import scipy
import torch

from torch_lifelong.core.capabilities import DropsRows, Forgets
from torch_lifelong.core.learner import Learner
from torch_lifelong.data.dedup.details import late_hashes
from torch_lifelong.data.dedup.events import SKETCHED, event_hashes
from torch_lifelong.data.dedup.hashing import (
    as_bits,
    as_ticks,
    in_single_precision,
    matched,
    name_hashes,
    row_hashes,
)
from torch_lifelong.data.dedup.identity import identifier_hashes, is_stamp, time_columns
from torch_lifelong.data.dedup.keys import as_codes
from torch_lifelong.data.dedup.overlap import CERTAIN_NATS, RETRY_NATS, Overlap
from torch_lifelong.data.dedup.seen import KEY, VALUES, Digest, SeenRows
from torch_lifelong.data.dedup.surprisal import Surprisal, surprisal
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.parse.cells import row_name
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing
from torch_lifelong.notices import warn

# A network's features of one input may differ by this share between batches or devices.
ROUNDING = 1e-4
# Two equal images are never chance. A text of up to COMMON_CHARACTERS, such as "thank you", may be.
IMAGE_NATS, NATS_PER_CHARACTER, COMMON_CHARACTERS = 30.0, 0.4, 15
_IF_ALL_NEW = "If all the rows are new, set data.repeats=true (in Python, repeats=True)."


def digest(encoder: TableEncoder, rows: Table, *, values: bool = True) -> Digest:
    """Hash a table's rows. Without ``values``, only the task and the key are read."""
    if not values:
        assert encoder.key is not None
        keys = encoder.key.hashes(rows)
        return Digest.keyed(rows.groups, _task_hashes(rows), keys, keys)
    columns = encoder.values(rows)
    for at, feature in enumerate(encoder.hashed):
        columns[at] = _exact(encoder, feature, columns[at])
    return _digest_of(encoder, rows, columns)


def _digest_of(encoder: TableEncoder, rows: Table, columns: list[np.ndarray]) -> Digest:
    """Hash rows whose ``TableEncoder.values`` are these columns."""
    tasks, n_features = _task_hashes(rows), len(encoder.hashed)
    columns = [*map(as_bits, columns[:SKETCHED]), *columns[SKETCHED:]]  # These are used twice.
    features = row_hashes(columns[:n_features]) if n_features else np.zeros_like(tasks)
    hashes = row_hashes(columns[n_features:], start=features)
    if encoder.key:
        return Digest.keyed(rows.groups, tasks, encoder.key.hashes(rows), hashes)
    designs = row_hashes([tasks, *columns[n_features + 1 :]], start=features)
    events = event_hashes(_times(encoder, rows), columns[:n_features], columns[n_features])
    added = (f for f in encoder.features if f.is_late and not is_stamp(f.name))
    late = late_hashes([_exact(encoder, f, f.values(rows)) for f in added], len(rows))
    identifiers = np.zeros(len(rows), np.uint32)
    if encoder.identifier and encoder.identifier in rows:
        identifiers = rows.column(encoder.identifier).parsed(identifier_hashes)
    return Digest(rows.groups, tasks, designs, hashes, events, late, identifiers)


def _as_recorded(seen: SeenRows, encoder: TableEncoder, rows: Table) -> Digest:
    """Hash rows as they were hashed when they were learned, if they have been."""
    given = digest(encoder, rows)
    if not seen.n_rounded:
        return given
    rounded = list(map(in_single_precision, encoder.values(rows)))
    return seen.as_recorded(given, _digest_of(encoder, rows, rounded))


def _task_hashes(rows: Table) -> np.ndarray:
    return name_hashes(rows.groups.names)[rows.groups.codes]


def _exact(encoder: TableEncoder, feature: Feature, values: np.ndarray) -> np.ndarray:
    """Return a feature's values in a form in which no two times hash alike."""
    is_date = feature.type == "date"
    return as_ticks(values, is_date=is_date) if is_date or feature.name == encoder.time else values


def _time_features(encoder: TableEncoder) -> list[Feature]:
    """Return the features that say when a row was observed."""
    dates = [feature for feature in encoder.hashed if feature.type == "date"]
    dates.sort(key=lambda feature: feature.tolerance > 0)  # An export's own date does not vary.
    others = (feature.name for feature in encoder.features if feature.type != "part")
    names = time_columns(encoder.time, (feature.name for feature in dates), others)
    return [feature for feature in encoder.features if feature.name in names]


def _times(encoder: TableEncoder, rows: Table) -> list[np.ndarray]:
    return [_exact(encoder, feature, feature.values(rows)) for feature in _time_features(encoder)]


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
    surprise = partial(_surprisal, encoder, rows)
    overlap = seen.overlap(
        _as_recorded(seen, encoder, rows),
        surprise,
        partial(_event_surprisal, encoder, rows),
        has_key=False,
        is_forecast=bool(encoder.time),
    )
    return without_repeats(rows, overlap, "rows that the model has learned")


def refuse_respelt_tasks(
    seen: SeenRows, encoder: TableEncoder, rows: Table, twins: dict[str, str]
) -> None:
    """Refuse rows that were learned under another spelling of their task, which ``twins`` gives."""
    if not twins:
        return
    rows = rows.without(~rows.names.isin(twins).to_numpy())
    respelt = replace(rows, names=rows.names.map(twins))
    surprise, has_key = partial(_surprisal, encoder, respelt), encoder.key is not None
    given = _as_recorded(seen, encoder, respelt)
    overlap = seen.overlap(given, surprise, has_key=has_key, is_forecast=False)
    if (is_equal := overlap.repeats | overlap.unclear).any():
        name = rows.names[is_equal].iloc[0]
        raise InputError(
            f"Task {name!r} has rows that the model has learned under {twins[name]!r}. Spell the "
            f"tasks as before. {_IF_ALL_NEW}"
        )


def without_repeats(rows: Table, overlap: Overlap, earlier: str) -> Table:
    """Leave out the repeats, or refuse a table in which they cannot be told from new rows."""
    if overlap.changed.any():
        count, first = _count_and_first(rows, overlap.changed)
        raise InputError(
            f"This table repeats {earlier}, but with another target in {count} (first: {first}). "
            "To correct rows, train with data.key, the columns that identify a row, or unlearn the "
            f"old rows first. {_IF_ALL_NEW}"
        )
    if overlap.unclear.any():
        count, first = _count_and_first(rows, overlap.unclear)
        raise InputError(
            f"This table repeats {earlier}, but for {count} (first: {first}) the values do not "
            "show which are repeats and which are new. Train with data.key, the columns that "
            f"identify a row, or give only the new rows. {_IF_ALL_NEW}"
        )
    if overlap.altered.any():
        count, first = _count_and_first(rows, overlap.altered)
        raise InputError(
            f"This table repeats {earlier}, but with other features in {count} (first: {first}). "
            "If a column changes with each export, as its date or a row number does, train with "
            "that column in data.ignore. To replace rows, train with data.key, the columns that "
            f"identify a row. {_IF_ALL_NEW}"
        )
    return rows.without(overlap.repeats)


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
            given = _rounded_hashes(features, targets)
            kept = _rounded_hashes(task.x.numpy(force=True), task.y.numpy(force=True))
            is_known[positions] = matched(given, kept)
            dropped[name] = torch.from_numpy(matched(kept, given)).to(task.x.device)
    _refuse_unknown(rows, is_known, "task and values")
    seen.remove(_as_recorded(seen, encoder, rows), VALUES)
    learner.drop_rows(dropped)
    if encoder.target.likelihood.per_class and not encoder.target.classes:
        _drop_empty_classes(learner, [name for name in dropped if name in learner])


def _rounded_hashes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Hash encoded rows, ignoring the rounding errors that a change of encoding leaves near 0."""
    return row_hashes([*x.round(9).T, y.astype(float)])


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
    nearest = kept[scipy.spatial.distance.cdist(features, kept).argmin(1)]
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


def _surprisal(encoder: TableEncoder, rows: Table) -> Surprisal:
    """Estimate how unlikely it is that each row equals an earlier one by chance."""
    features = encoder.hashed
    columns = encoder.values(rows)[: len(features) + 1]
    target = columns.pop()
    at = _date_position(encoder)
    times = None if at is None else columns.pop(at)
    return surprisal(_task_hashes(rows), columns, target, times, _input_nats(encoder, rows))


def _event_surprisal(encoder: TableEncoder, rows: Table, marked: np.ndarray) -> Surprisal:
    """Estimate the same for the marked rows' times and targets alone."""
    columns, at = encoder.values(rows), _date_position(encoder)
    tasks, target = _task_hashes(rows)[marked], columns[len(encoder.hashed)][marked]
    if at is not None:
        return surprisal(tasks, [], target, columns[at][marked])
    return surprisal(row_hashes([tasks, *(t[marked] for t in _times(encoder, rows))]), [], target)


def _date_position(encoder: TableEncoder) -> int | None:
    """Return the position, among the hashed features, of any that puts the rows in order."""
    names = [f.name for f in _time_features(encoder) if f.type == "date" or f.name == encoder.time]
    return next((at for at, f in enumerate(encoder.hashed) if f.name in names), None)


def _input_nats(encoder: TableEncoder, rows: Table) -> np.ndarray | float:
    """Return a cautious surprisal of each row's image, text or array coming twice."""
    if (raw := encoder.input) is None:
        return 0.0
    if raw.type == "text":
        lengths = rows.column(raw.name).text.str.len().to_numpy(float)
        return (NATS_PER_CHARACTER * (lengths - COMMON_CHARACTERS)).clip(0, IMAGE_NATS)
    return IMAGE_NATS if raw.type == "image" else min(math.prod(raw.shape) / 2, IMAGE_NATS)


def _unseen_by_key(
    seen: SeenRows, encoder: TableEncoder, learner: Learner[Any], rows: Table, is_widening: bool
) -> Table:
    given = _as_recorded(seen, encoder, rows)
    is_known, is_unchanged = seen.by_key(given)
    left_out = is_unchanged & (not is_widening)
    if (changed := is_known & ~left_out).any():
        count, first = _count_and_first(rows, changed)
        change = f"The values under a known key have changed in {count} (first: {first})"
        if not (drops_rows(learner) and encoder.has_key_column):
            raise InputError(f"{change}, but {_cannot('replace', learner)}")
        warn("replaced_rows", f"{change}. They replace the earlier ones.", count=int(changed.sum()))
    if not is_known.all():
        _refuse_doubles(seen, encoder, rows.without(is_known), given.select(~is_known))
    return rows.without(left_out)


def _refuse_doubles(seen: SeenRows, encoder: TableEncoder, rows: Table, given: Digest) -> None:
    """Refuse rows under new keys that evidently are learned ones, in another task or respelt."""
    surprise = cache(partial(_surprisal, encoder, rows))
    moved = seen.elsewhere(given)
    if moved.any() and (surprise().target + surprise().all_features)[moved].sum() > RETRY_NATS:
        count, first = _count_and_first(rows, moved)
        raise InputError(
            f"The model has learned {count} under another task, with the same key and values "
            f"(first: {first}). To move rows, unlearn them first. {_IF_ALL_NEW}"
        )
    overlap = seen.overlap(given, surprise, has_key=True, is_forecast=False)
    is_equal = overlap.repeats | overlap.unclear
    # The key says that the rows are new, so it takes strong evidence to doubt that.
    if (
        is_equal.any()
        and (surprise().anywhere + surprise().features)[is_equal].sum() > 3 * CERTAIN_NATS
    ):
        count, first = _count_and_first(rows, is_equal)
        raise InputError(
            f"The model has learned {count} with the same values under another key (first: "
            f"{first}). Spell data.key's columns as before, where 7 is not 007. {_IF_ALL_NEW}"
        )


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
