"""Erasing from a model's encoding what it knows only from rows that have been taken out.

The encoding is fitted again to the rows that are left, as the learner keeps or has summarised them,
and the learner then follows that change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.capabilities import DropsRows, Recodes
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.recoding import Recoding, Units
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.task import Label
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.encode.levels import level_of
from torch_lifelong.data.encode.roles import Columns
from torch_lifelong.data.encode.statistics import Statistics, described_features
from torch_lifelong.data.encode.target import FORGOTTEN
from torch_lifelong.model.dedup import drops_rows
from torch_lifelong.model.shown import ShownValues, Value
from torch_lifelong.model.traits import Trait, Traits, shows_gaps, without

CONSTANT = 1e-12  # A column is constant if its standard deviation is below this share of its size.
BLOCK_TASKS = 1_000  # The rows of this many tasks are measured at a time.


class Measures(NamedTuple):
    """For each of the learner's features ``(d,)``: the values that are left, in their own units."""

    n_values: Tensor
    mean: Tensor
    squares: Tensor  # the sum of squared deviations

    def select(self, features: slice) -> "Measures":
        """Return the measures of some features."""
        return Measures(*(part[features] for part in self))

    @classmethod
    def pooled(cls, parts: Sequence["Measures"]) -> "Measures":
        """Measure all the parts' rows together."""
        counts, means, squares = map(torch.stack, zip(*parts, strict=True))
        count, first = counts.sum(0), means.gather(0, counts.argmax(0)[None])[0]
        mean = first + (counts * (means - first)).sum(0) / count.clamp_min(1)
        return cls(count, mean, (squares + counts * (means - mean).square()).sum(0))


class _Column(NamedTuple):
    """A refitted column, with ``Recoding``'s facts about each of the features that it had."""

    feature: Feature
    is_kept: list[bool]
    constants: list[float]
    statistic: Any


def erase(
    shown: ShownValues,
    taken: set[Value],
    traits: set[Trait],
    settings: Columns,
    schema: Callable[[TableEncoder], Schema],
) -> tuple[TableEncoder, Statistics]:
    """Return the encoding and the statistics of the rows that are left, and recode the learner.

    Args:
        shown: It holds the learner, from which rows have been taken, and the encoding so far.
        taken: The categories, parents and labels that those rows' tasks had shown.
        traits: The units and codes that they had shown.
        settings: What the user has said of the columns.
        schema: Gives the learner's schema for an encoding.
    """
    learner, is_scaled = shown.learner, settings.scale
    old = without(shown.encoder, traits and traits - Traits(shown).of_any(learner.names))
    gone = taken - shown.of_any(learner.names)
    new = replace(old, features=tuple(_masked(feature, gone) for feature in old.features))
    labels = frozenset(label for column, label in gone if column is None)
    if old.target.scale:  # These are ratings, which are mere numbers to the learner.
        new = replace(new, target=replace(old.target, scale=old.target.scale.without(labels)))
        labels = frozenset()
    if not isinstance(learner, Recodes):
        return new, {}
    renamed: dict[Label, Label] = {}
    if old.target.kind == "binary":  # It needs both labels, so one can only lose its name.
        is_own = settings.positive is None and FORGOTTEN not in old.target.classes
        renamed, labels = dict.fromkeys(labels if is_own else (), FORGOTTEN), frozenset()
    classes = tuple(renamed.get(each, each) for each in old.target.classes if each not in labels)
    new = replace(new, target=replace(new.target, classes=classes))
    # A network's inputs must stay as they are, and the learner does not have them.
    old_features = () if shown.is_fixed else old.features
    if not (old_features or labels or renamed):
        return new, {}
    old_units = _units(learner, old_features, shown.starts)
    empty = {} if drops_rows(learner) else _empty_features(shown)
    measures = _measure(learner, old_units, empty)
    columns = [
        _refitted(feature, measures.select(slice(start, stop)), gone, is_scaled)
        for feature, (start, stop) in zip(old_features, pairwise(shown.starts), strict=False)
    ]
    features = tuple(column.feature for column in columns)
    new = replace(new, features=features or new.features)
    n_others = learner.n_features - sum(len(column.is_kept) for column in columns)
    others = _Column(Feature("", "number"), [True] * n_others, [math.nan] * n_others, None)
    # An extractor's features come before the table's, and a key comes after them.
    is_kept, constants = (
        old_units.centre.new_tensor(list(chain(*parts))).roll(-int(old.has_key_column))
        for parts in zip(*((c.is_kept, c.constants) for c in (others, *columns)), strict=True)
    )
    kept = is_kept.nonzero()[:, 0]
    before, after = (
        old_units.select(kept),
        _units(learner, features, shown.starts, True).select(kept),
    )
    empty = {name: marks[kept] for name, marks in empty.items()}
    changes = constants[kept], labels, schema(new), renamed, empty
    learner.recode(Recoding(len(is_kept), kept, before, after, *changes))
    described = {feature.name for feature in described_features(new)}
    columns = [column for column in columns if column.feature.name in described]
    return new, {column.feature.name: column.statistic for column in columns if column.statistic}


def rename_label(learner: Learner[Any], old: Label, new: Label) -> None:
    """Give one of a learner's labels another name."""
    assert isinstance(learner, Recodes)
    if new != old:
        same, kept = (
            _units(learner, (), ()),
            torch.arange(learner.n_features).to(learner.anchor.device),
        )
        changes = same.blank, frozenset[Label](), learner.schema, {old: new}
        learner.recode(Recoding(len(kept), kept, same, same, *changes))


def _empty_features(shown: ShownValues) -> dict[str, Tensor]:
    """Mark, for each task that has any, the features in which it has had no value."""
    traits, device = Traits(shown), shown.learner.anchor.device
    pairs = ((name, traits.empty_in(name)) for name in shown.learner.names)
    return {name: torch.from_numpy(marks).to(device) for name, marks in pairs if marks.any()}


def _refitted(feature: Feature, measures: Measures, gone: set[Value], is_scaled: bool) -> _Column:
    """Fit a column to the measures of its features."""
    counts, means, squares = (part.tolist() for part in measures)
    is_kept = [True] * len(counts)
    # A summary leaves rounding errors in an indicator that no row has.
    sizes = measures.mean.square() + measures.squares / measures.n_values.clamp_min(1)
    constants = [0.0 if size < CONSTANT**2 else math.nan for size in sizes.tolist()]
    if feature.type in ("number", "date"):
        feature = _rescaled(feature, counts[0], means[0], squares[0], is_scaled)
        constant = (feature.fill - feature.centre) / feature.scale
        constants[0] = constant if feature.tolerance else math.nan
        described = (round(counts[0]), means[0], squares[0]) if counts[0] else None
        return _Column(feature, is_kept, constants, described)
    if not (narrower := _without(feature, gone)).levels:
        return _Column(_masked(feature, gone), is_kept, constants, None)
    is_kept = [level in narrower.levels for level in feature.levels]
    n_rows = (round(share * counts[0]) for share in compress(means, is_kept))
    return _Column(narrower, is_kept, constants, dict(zip(narrower.levels, n_rows, strict=True)))


def _units(
    learner: Learner[Any], features: Sequence[Feature], starts: Sequence[int], is_new: bool = False
) -> Units:
    """Return the units of the learner's features, of which these columns begin at ``starts``."""
    units = [[0.0, 1.0, torch.nan] for _ in range(learner.n_features)]
    for feature, start in zip(features, starts, strict=False):
        if feature.type in ("number", "date"):
            is_marked = shows_gaps(feature) or is_new
            units[start] = [
                feature.centre,
                feature.scale,
                feature.blank[0] if is_marked else torch.nan,
            ]
    return Units(*learner.anchor.new_tensor(units, dtype=torch.float64).view(-1, 3).T)


def _measure(learner: Learner[Any], units: Units, empty: dict[str, Tensor]) -> Measures:
    """Measure the values in all the learner's rows or summaries."""
    blocks = []
    for start in range(0, len(learner.names), BLOCK_TASKS):
        names = learner.names[start : start + BLOCK_TASKS]
        blocks.append(
            Measures.pooled(
                [_measure_task(learner, name, units, empty.get(name)) for name in names]
            )
        )
    return Measures.pooled(blocks)


def _measure_task(
    learner: Learner[Any], name: str, units: Units, is_empty: Tensor | None
) -> Measures:
    if drops_rows(learner):
        assert isinstance(learner, DropsRows)
        values = units.values(learner.rows_of(name).x)
        mean = values.nanmean(0).nan_to_num()
        return Measures((~values.isnan()).sum(0).to(mean), mean, (values - mean).square().nansum(0))
    assert isinstance(learner, Recodes)
    n_rows, mean, variance = learner.moments_of(name)
    mean = mean[:-1] * units.scale + units.centre
    parts = n_rows.expand_as(mean), mean, n_rows * variance[:-1] * units.scale.square()
    return Measures(*(part if is_empty is None else part * ~is_empty for part in parts))


def _rescaled(
    feature: Feature, count: float, mean: float, squares: float, is_scaled: bool
) -> Feature:
    """Give a number or a date the mean and standard deviation of the values that are left."""
    std = (squares / max(count, 1)) ** 0.5
    # Values have come back through the old units, with rounding errors of the size of those.
    size = abs(mean) + abs(feature.centre)
    tolerance = 0.0
    if std <= max(CONSTANT * size, feature.tolerance):
        mean = 0.0 if abs(mean) <= CONSTANT * size else float(f"{mean:.13g}")
        std, tolerance = 1.0, max(CONSTANT * max(abs(mean), 1e-3), feature.tolerance)
    centre, scale = (mean, std) if is_scaled else (0.0, 1.0)
    return replace(feature, fill=mean, centre=centre, scale=scale, tolerance=tolerance)


def _without(feature: Feature, gone: set[Value]) -> Feature:
    """Take levels out of a category or a parent. The level of an empty cell is nobody's value."""
    levels = [level for level in feature.levels if not level or (feature.name, level) not in gone]
    spellings = (s for s in feature.spellings if (feature.name, level_of(s)) not in gone)
    return replace(feature, levels=tuple(levels), spellings=tuple(spellings))


def _masked(feature: Feature, gone: set[Value]) -> Feature:
    """Take the names from levels whose indicators have to stay."""
    levels = (
        f"(forgotten {position})" if (feature.name, level) in gone else level
        for position, level in enumerate(feature.levels, 1)
    )
    return replace(_without(feature, gone), levels=tuple(levels))
