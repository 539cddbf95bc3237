"""Fitting the numbers that the members take in place of the codes of levels, parts and texts.

They are fitted first, on all kept rows. The sample's rows get values that have not seen their own
targets, so that the members learn how far such a value can be trusted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from torch_lifelong.core.schema import MISSING, TOKEN_CODES, Schema
from torch_lifelong.learners.auto import lookup
from torch_lifelong.learners.auto.basis import MAX_PARENTS
from torch_lifelong.learners.auto.levels import Crossed, Pool, crossed, task_effects
from torch_lifelong.learners.auto.outliers import target_bounds
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.auto.text import text_scores

FAR_STD = 6.0  # A feature is clipped at this many standard deviations.
# The sample hides a part's effect from one task in this many. The members then learn how much more
# a task varies if that part of its name is new.
HIDDEN_EVERY = 8
DRAWS = 64  # Those tasks are the most typical of this many random sets.
BLOCK_ROWS = 8192  # The number of texts that are unpacked at a time.


class Coded(NamedTuple):
    """The sample's rows with numbers in place of their codes, and how to find those for any row."""

    x: Tensor
    optimism: float  # the ratio of the errors out of fold to those with all rows' effects
    tables: dict[str, Tensor]  # fields of a ``Basis``


def fit_codes(
    schema: Schema, kind: str, tasks: Sequence[TaskRows], others: Sequence[TaskRows]
) -> Coded:
    """Fit to the sample's ``tasks``, and to the ``others`` that ``rows.undrawn`` gives."""
    rows = TaskRows.join([*tasks, *others])
    numbers = np.r_[: len(tasks), : len(others)]
    task_ids = np.repeat(numbers, [len(task.y) for task in (*tasks, *others)])
    x, n = rows.x.cpu().double(), sum(len(task.y) for task in tasks)
    firsts = x[:, schema.parts][np.unique(task_ids, return_index=True)[1]]
    y, weights = rows.y.cpu().double(), schema.column("weight", x).numpy()
    pool = Pool(
        (y if kind == "binary" else y.clamp(*target_bounds(y))).numpy(),
        (weights + 1e-12) / (weights.mean() + 1e-12),
        schema.column("exposure", x).numpy(),
        _features(schema, x),
        task_ids,
        [_numbered(x[:, column]) for column in schema.groups],
        [_numbered(codes) for codes in firsts.T],
    )
    model, optimism, tables = crossed(pool, kind), 1.0, dict[str, Tensor]()
    filled = x[:n].index_fill(1, torch.tensor(schema.coded) % x.shape[1], 0)
    if schema.groups or schema.parts:
        optimism, tables = _fill_levels(filled, schema, x, model)
    tables |= _fill_texts(filled, schema, x, model, kind)
    device = rows.x.device
    return Coded(filled.to(rows.x), optimism, {k: v.to(device) for k, v in tables.items()})


def _fill_levels(
    filled: Tensor, schema: Schema, x: Tensor, model: Crossed
) -> tuple[float, dict[str, Tensor]]:
    """Write the effects of levels and parts into the sample. Return the optimism and the tables."""
    columns = torch.tensor([*schema.groups, *schema.parts]) % x.shape[1]
    numbers = torch.tensor([0] * len(schema.groups) + list(range(1, len(schema.parts) + 1)))
    keys, entries = lookup.keys_of(x[:, columns]).numpy(), []
    by_level, by_row, optimism = model.level_effects()
    for at, column in enumerate(schema.groups):
        entries.append([_one_each(keys[:, at], model.groups[at].levels), by_level[at]])
        filled[:, column] = torch.from_numpy(by_row[at][: len(filled)])
    tasks = model.pool.tasks
    task_keys = lookup.task_keys(x[:, columns], numbers).numpy()
    for at, part in enumerate(model.parts, len(schema.groups)):
        codes, levels = x[:, columns[at]], part.levels[tasks]
        is_used = np.ones(len(part.counts), bool)
        if torch.equal(codes, schema.column("parent", x, 0)):  # The commonest have indicators.
            is_used[np.argsort(-np.bincount(levels), kind="stable")[:MAX_PARENTS]] = False
        if not is_used.any() or (effects := task_effects(part)) is None:
            continue
        effects = np.where(part.counts[part.levels] > 1, effects, MISSING)
        effects *= is_used[part.levels]
        entries.append([_one_each(keys[:, at], levels), part.deviations * is_used])
        entries.append([_one_each(task_keys[:, at], tasks), effects.copy()])
        drawn = tasks[: len(filled)]
        effects[_typical(effects[: drawn.max() + 1], at)] = MISSING
        filled[:, columns[at]] = torch.from_numpy(effects[drawn])
    if not entries:
        return optimism, {}
    table = lookup.table_of([torch.from_numpy(np.stack(entry)) for entry in entries])
    return optimism, {"groups": torch.stack([columns, numbers]), "level_table": table}


def _fill_texts(
    filled: Tensor, schema: Schema, x: Tensor, model: Crossed, kind: str
) -> dict[str, Tensor]:
    """Write the score of each text that helps into its first column. Return the tables."""
    texts: list[Tensor] = []
    entries = []
    for start, stop in schema.texts:
        columns, offset = torch.arange(start, stop) % x.shape[1], len(texts) * lookup.STRIDE
        tokens, keys = _tokens(x, columns)
        if (scores := text_scores(tokens, model, kind)) is None:
            continue
        entries.append([scores.codes + offset, scores.weights * scores.idf, scores.idf**2])
        keys, same = np.unique(keys - offset, return_inverse=True)
        means = np.bincount(same, scores.held_out) / np.bincount(same)
        entries.append([keys, means, np.zeros_like(means)])
        filled[:, start] = torch.from_numpy(scores.held_out[: len(filled)])
        texts.append(columns)
    if not texts:
        return {}
    return {
        "texts": torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1),
        "token_table": lookup.table_of([torch.from_numpy(np.stack(entry)) for entry in entries]),
    }


def _tokens(x: Tensor, columns: Tensor) -> tuple["scipy.sparse.csr_array", np.ndarray]:
    """Return a text's tokens as a matrix with a column for each code, and each row's key."""
    codes, sizes, keys = [], [np.zeros(1, int)], []
    for block in x.split(BLOCK_ROWS):
        tokens = lookup.tokens_in(block[:, columns])
        keys.append(lookup.text_keys(tokens[:, None])[:, 0].numpy())
        whole = tokens.int().numpy()
        codes.append(whole[whole > 0])
        sizes.append(np.count_nonzero(whole, axis=1))
    indices, ends = np.concatenate(codes), np.concatenate(sizes).cumsum()
    matrix = scipy.sparse.csr_array(
        (np.ones(len(indices), bool), indices, ends), (len(x), TOKEN_CODES)
    )
    return matrix, np.concatenate(keys)


def _features(schema: Schema, x: Tensor) -> np.ndarray:
    """Return a column of ones, and the standardised features that vary."""
    skipped = {j % x.shape[1] for j in (*schema.roles[1:], *schema.coded) if j is not None}
    values = x[:, [j for j in range(x.shape[1]) if j not in skipped]].numpy()
    values = values[:, np.ptp(values, axis=0) > 1e-12 * np.abs(values).max(0)]
    is_given = values != MISSING
    values = (values - values.mean(0, where=is_given)) * is_given
    values = (values / (values.std(0) + 1e-300)).clip(-FAR_STD, FAR_STD)
    return np.hstack([np.ones((len(x), 1)), values])


def _numbered(codes: Tensor) -> np.ndarray:
    return np.unique(codes.numpy(), return_inverse=True)[1]


def _one_each(keys: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return each level's key, from those of its rows."""
    by_level = np.empty(levels.max() + 1)
    by_level[levels] = keys
    return by_level


def _typical(effects: np.ndarray, seed: int) -> np.ndarray:
    """Choose one task in ``HIDDEN_EVERY``, with about the mean and the spread of all effects."""
    if len(effects) < HIDDEN_EVERY:
        return np.empty(0, int)
    count = max(len(effects) // HIDDEN_EVERY, 2)
    draws = np.random.default_rng(seed).random((DRAWS, len(effects))).argsort(1)[:, :count]
    chosen = effects[draws]
    misfit = 4 * (chosen.mean(1) - effects.mean()) ** 2 + (chosen.std(1) - effects.std()) ** 2
    return draws[misfit.round(9).argmin()]
