"""Why a model predicts what it does: the parts of a prediction, and each task's effects."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
import torch

from torch_lifelong.core.capabilities import GivesContrasts
from torch_lifelong.core.contrasts import Changes, predictor_contrasts
from torch_lifelong.core.predictor import no_grad_or_autocast
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.groups import Groups
from torch_lifelong.errors import InputError, require
from torch_lifelong.model.analysis.paths import CELLS, STRETCHES, Paths, groups_of
from torch_lifelong.model.pipeline import Pipeline
from torch_lifelong.model.predictions import means

BASELINE = "(baseline)"


class Block(NamedTuple):
    """A table's column, and where its features lie in what the learner takes."""

    name: str
    at: slice
    feature: Feature | None  # none for the input column


def blocks_of(model: Pipeline) -> list[Block]:
    """Return the columns that a prediction reads."""
    encoder = model.encoding
    assert encoder is not None
    if model.learner.takes_raw_inputs or (model.extractor and not encoder.input):
        raise InputError("This model reads its inputs through a network, so columns have no parts.")
    start = model.learner.n_features - len(encoder.names)
    ends = start + np.cumsum([0, *(len(feature.names) for feature in encoder.features)])
    blocks = [Block(encoder.input.name, slice(0, start), None)] if encoder.input else []
    pairs = zip(encoder.features, pairwise(ends.tolist()), strict=True)
    blocks += [Block(f.name, slice(*at), f) for f, at in pairs if f.type != "weight"]
    # A part of the task that is also a feature or the parent counts toward the baseline.
    named = {feature.name for feature in encoder.features if feature.type != "part"}
    return [b for b in blocks if not (b.feature and b.feature.type == "part" and b.name in named)]


def typical_row(model: Pipeline) -> np.ndarray:
    """Encode the mean of each number and the shares of each category, and an exposure of 1."""
    row = np.zeros(model.learner.n_features)
    for name, at, feature in blocks_of(model):
        seen = model.statistics.get(name, {})
        if feature and feature.type == "category":
            counts = np.array([seen.get(level, 0) for level in feature.levels]) + 1e-9
            row[at] = counts / counts.sum()
        elif feature and feature.type in ("number", "date"):
            row[at.start] = ((seen[1] if seen else feature.fill) - feature.centre) / feature.scale
        elif feature and feature.type == "exposure":
            row[at] = 1
    return row


def explain(model: Pipeline, groups: Groups, x: np.ndarray) -> pd.DataFrame:
    """Split each prediction into a baseline and a part for each column, both shared and own."""
    blocks, start = blocks_of(model), typical_row(model)
    turns, is_smooth = np.full(len(start), -1), np.zeros(len(start), bool)
    for index, (_, span, feature) in enumerate(blocks):
        turns[span] = index
        is_smooth[span] = not feature or feature.type in ("number", "date", "category")
    parts = [np.empty((2, 0, 1 + len(blocks)))]
    size = max(CELLS // (STRETCHES * max(len(start), 1)), 1)
    for at in range(0, len(x), size):
        rows = groups.order[at : at + size]
        known, new = groups_of(groups, rows), Groups([None], np.zeros(len(rows), int))
        classes = np.zeros(len(rows), int)
        if model.learner.likelihood.per_class:
            classes = means(model.learner, known, x[rows]).argmax(1)
        paths = Paths(model.learner, known, x[rows], classes, start, turns, is_smooth)
        parts.append(np.stack([paths._replace(groups=new).parts(), paths.parts()]))
    shared, total = np.concatenate(parts, 1)[:, np.argsort(groups.order)]
    own_parts = total - shared
    for index, block in enumerate(blocks, 1):
        if block.feature and block.feature.type in ("parent", "part"):  # fixed for a known task
            own_parts[:, 0] += own_parts[:, index]
            own_parts[:, index] = 0
    names = [["shared", "own"], [BASELINE, *(block.name for block in blocks)]]
    return pd.DataFrame(np.hstack([shared, own_parts]), columns=pd.MultiIndex.from_product(names))


class _Contrast(NamedTuple):
    """Two rows that differ in one column: ``ends``, plus what they keep of a task's row."""

    name: str
    kept: np.ndarray  # (d,)
    ends: np.ndarray  # (2, d)
    length: float  # in the column's own units


def _contrasts(model: Pipeline) -> Iterator[_Contrast]:
    typical = typical_row(model)
    for name, at, feature in blocks_of(model):
        kept, rows = np.ones_like(typical), np.zeros((2, len(typical)))
        if feature and feature.type in ("number", "date"):
            n, _, squares = model.statistics.get(name, (1, 0, 0))
            std = (squares / n) ** 0.5 or feature.scale
            rows[:, at.start] = np.array([-0.5, 0.5]) * std / feature.scale
            yield _Contrast(name, kept, rows, std)
        elif feature and feature.type == "category":
            kept[at], usual = 0, int(typical[at].argmax())
            for index, level in enumerate(feature.spelled_levels):
                if index != usual:
                    ends = rows.copy()
                    ends[[0, 1], [at.start + usual, at.start + index]] = 1
                    label = f"{name}: {level} against {feature.spelled_levels[usual]}"
                    yield _Contrast(label, kept, ends, 1.0)


def effects(model: Pipeline, names: Sequence[str], level: float) -> pd.DataFrame:
    """Return each task's effect of each column, with a central interval at ``level``."""
    require(isinstance(level, float) and 0 < level < 1, "level", level, "a number between 0 and 1")
    if not (contrasts := list(_contrasts(model))):
        raise InputError("The model reads no numbers, dates or categories, so it has no effects.")
    labels, kept, ends, lengths = map(np.array, zip(*contrasts, strict=True))
    learner, device = model.learner, model.learner.anchor.device
    changes = Changes(*(torch.tensor(a, device=device) for a in (kept, ends, typical_row(model))))
    with no_grad_or_autocast(device):
        if isinstance(learner, GivesContrasts):
            rises = learner.contrasts(names, changes)
        else:
            rises = predictor_contrasts(learner, names, changes)
    mean, variance = (part.numpy(force=True) for part in rises)
    reach = scipy.special.ndtri((1 + level) / 2) * np.sqrt(variance)
    index = pd.Index(names, name="task")
    if learner.likelihood.per_class:
        rows = [(name, label) for name in names for label in learner.classes(name)]
        index = pd.MultiIndex.from_tuples(rows, names=["task", "class"])
    parts = {"effect": mean, "lower": mean - reach, "upper": mean + reach}
    return pd.concat(
        {k: pd.DataFrame(v / lengths, index, labels) for k, v in parts.items()}, axis=1
    )
