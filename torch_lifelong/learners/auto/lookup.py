"""Reading a fitted number in place of a row's codes: a level's effect, or a text's score.

A table is a matrix whose first row holds sorted keys. A key is a code, plus ``STRIDE`` times the
position of its column. The negative keys are those of whole tasks and whole texts that the refit
saw. They hold out-of-fold values, so that no head is solved from values that have seen its targets.
"""

import math

import torch
from torch import Tensor

from torch_lifelong.core.schema import MISSING, TOKEN_CODES

STRIDE = 2.0**49  # Every code is below this.
BRANCHES = 16  # Each step of an exported program's search narrows it by this factor.


def with_effects(x: Tensor, groups: Tensor, table: Tensor) -> Tensor:
    """Replace the codes of levels in rows ``(..., d)`` by their effects.

    Args:
        x: The rows.
        groups: ``(2, g)``: the columns, and for a part of the task its number from 1, or else 0.
        table: ``(2, keys)``: the keys and their effects. A new level has an effect of 0, or
            ``MISSING`` if it is a part of the task.
    """
    columns, parts = groups[0], groups[1].to(x)
    codes = x[..., columns]
    at, is_known = _find(table[0], keys_of(codes))
    effects = table[1][at].where(is_known, parts.sign() * MISSING)
    at, is_seen = _find(table[0], task_keys(codes, parts))
    return _replaced(x, columns, table[1][at].where(is_seen, effects))


def with_scores(x: Tensor, texts: Tensor, table: Tensor) -> Tensor:
    """Put each text's score in the first of its columns of rows ``(..., d)``.

    Args:
        x: The rows.
        texts: ``(t, width)``: the columns of each text, padded with -1.
        table: ``(3, keys)``: the keys, the tokens' weights times their IDF, and that IDF squared.
    """
    tokens = tokens_in(x[..., texts.clamp_min(0)] * (texts >= 0).to(x))
    at, is_known = _find(table[0], keys_of(tokens.mT).mT)
    sums, squares = ((values[at] * is_known.to(x)).sum(-1) for values in (table[1], table[2]))
    at, is_seen = _find(table[0], text_keys(tokens))
    scores = table[1][at].where(is_seen, sums / squares.clamp_min(1e-9).sqrt())
    return _replaced(x, texts[:, 0], scores)


def tokens_in(numbers: Tensor) -> Tensor:
    """Unpack a text's numbers ``(..., width)`` into codes ``(..., 2 * width)``; 0 is no token."""
    high = (numbers / TOKEN_CODES).floor()
    return torch.cat([high, numbers - high * TOKEN_CODES], -1)


def keys_of(codes: Tensor) -> Tensor:
    """Return the keys of the codes ``(..., columns)``."""
    return codes + torch.arange(codes.shape[-1], device=codes.device).to(codes) * STRIDE


def task_keys(codes: Tensor, parts: Tensor) -> Tensor:
    """Return the keys ``(..., g)`` of the rows' tasks, from the codes of their parts."""
    return _whole_keys((codes * parts).sum(-1, keepdim=True).expand_as(codes))


def text_keys(tokens: Tensor) -> Tensor:
    """Return the keys ``(..., t)`` of whole texts, from their tokens ``(..., t, codes)``."""
    return _whole_keys(tokens[..., 0] * 2**22 + tokens.sum(-1))


def table_of(entries: list[Tensor]) -> Tensor:
    """Join parts ``(rows, keys)`` into a table. Its last key, infinity, ends every search."""
    table = torch.cat([*entries, entries[0].new_zeros(len(entries[0]), 1)], 1)
    table[0, -1] = torch.inf
    return table[:, table[0].argsort(stable=True)]


def _whole_keys(sums: Tensor) -> Tensor:
    return -2 - keys_of(sums - (sums / STRIDE).floor() * STRIDE)


def _find(keys: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of values among sorted keys, and whether they are there."""
    if torch.compiler.is_exporting():  # ONNX has no sorted search.
        at, last = torch.zeros_like(given).long(), keys.shape[0] - 1
        for power in reversed(range(math.ceil(math.log(last + 2, BRANCHES)))):
            steps = torch.arange(1, BRANCHES, device=keys.device) * BRANCHES**power
            are_passed = keys[(at[..., None] + steps).clamp_max(last)] <= given[..., None]
            at = at + are_passed.long().sum(-1) * BRANCHES**power
    else:
        at = torch.searchsorted(keys, given.contiguous()).clamp_max(len(keys) - 1)
    return at, keys[at] == given


def _replaced(x: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    own = torch.arange(x.shape[-1], device=x.device)
    new = torch.arange(columns.shape[0], device=x.device)[:, None] + x.shape[-1]
    order = own + ((new - own) * (columns[:, None] == own).long()).sum(0)
    return torch.cat([x, values], -1)[..., order]
