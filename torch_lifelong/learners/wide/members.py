"""The bank's members, how they are fitted together, and how a task is solved under them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.state.records import Slot
from torch_lifelong.learners.wide.blend import Blend
from torch_lifelong.learners.wide.borrowing import Borrowing, Memory
from torch_lifelong.learners.wide.factors import FEWEST_TASKS, WITHHELD_EVERY
from torch_lifelong.learners.wide.frame import Frame
from torch_lifelong.learners.wide.frequencies import Frequencies, LabelCounts
from torch_lifelong.learners.wide.metric import LearnedMetric, Metric, own_prototypes
from torch_lifelong.learners.wide.own import OwnRidge, Penalties
from torch_lifelong.learners.wide.sample import N_FOLDS, Sample, WideTask
from torch_lifelong.learners.wide.shared import Shared, SharedModels
from torch_lifelong.learners.wide.support import Heads, Support, scores_of, supports
from torch_lifelong.learners.wide.weights import FOR_NEW_TASKS, HEADS, HeldOut
from torch_lifelong.numerics.batches import group_sums

# The heads are weighed on the first tasks of the sample that have this many rows, and their
# penalties are chosen on fewer, which are thinned.
VALIDATION_ROWS, TUNING_ROWS, TUNING_TASK_ROWS = 1500, 800, 512


class Parts(NamedTuple):
    """What each member has learned. A member that does not apply, or has no weight, has nothing."""

    frame: Frame
    penalties: Penalties
    counts: LabelCounts | None = None
    metric: Metric | None = None
    memory: Memory | None = None
    shared: Shared | None = None

    def features(self, design: Tensor) -> Tensor:
        """Return what every head is linear in: the design, and then the shared functions."""
        return design if self.shared is None else self.shared.features(self.frame, design)


class Fitted(NamedTuple):
    """A fitted bank."""

    likelihood: Likelihood
    parts: Parts
    blend: Blend


class SolvedTask(NamedTuple):
    """One task's blend of all heads."""

    weights: Tensor  # (p, columns) on ``Parts.features``
    scale: Tensor  # () of its errors, in the frame's units, if its targets are numbers


class Members(nn.Module):
    """Representations of wide features, each with a head per task, under exponential weights.

    Its methods take and return what is fitted as values. Only ``put`` changes what it stores.
    """

    def __init__(self) -> None:
        super().__init__()
        self.frame, self.blend = Slot(Frame), Slot(Blend)
        self.ridge, self.frequencies = OwnRidge(), Frequencies()
        self.metric, self.borrowing, self.shared = LearnedMetric(), Borrowing(), SharedModels()

    def stored(self, likelihood: Likelihood) -> Fitted:
        """Return what ``put`` stored."""
        states: list[Any] = [*(slot.peek() for slot in self._slots()), self.shared.peek()]
        return Fitted(likelihood, Parts(*states), self.blend.value)

    def put(self, fitted: Fitted | None) -> None:
        """Store a fitted bank, or nothing."""
        *records, shared = fitted.parts if fitted else len(Parts._fields) * [None]
        pairs = zip([*self._slots(), self.blend], [*records, fitted and fitted.blend], strict=True)
        for slot, record in pairs:
            slot.put(record)
        self.shared.put(shared)

    def fit(self, tasks: Sequence[WideTask], likelihood: Likelihood, schema: Schema) -> Fitted:
        """Fit the members to tasks that come in random order, and weigh their heads."""
        sample = Sample.of(tasks, likelihood, schema)
        frame, z = sample.frame, sample.z
        step = WITHHELD_EVERY if len(tasks) >= FEWEST_TASKS else 1
        batches = _by_fold(sample, step, TUNING_ROWS, TUNING_TASK_ROWS)
        tuning = [(fold, support) for fold, _, support in batches]
        penalties = self.ridge.fit(frame, [batch for _, batch in tuning])
        fits = [Parts(frame, penalties)] * (N_FOLDS + 1)
        if likelihood.has_classes:
            learned = zip(self.frequencies.fit(sample), self.metric.fit(sample), strict=True)
            fits = [
                Parts(frame, penalties, counts, metric, self.borrowing.fit(sample, metric))
                for counts, metric in learned
            ]
        if shared := self.shared.fit(sample, tuning):
            fits = [parts._replace(shared=each) for parts, each in zip(fits, shared, strict=True)]

        step = WITHHELD_EVERY if shared and shared[0].smooth else 1
        known: list[HeldOut] = []
        new: list[HeldOut] = []
        seen: list[HeldOut] = []
        for fold, positions, support in _by_fold(sample, step, VALIDATION_ROWS, len(z)):
            features, task = fits[fold].features(support.design), support.keys.new_tensor(positions)
            for rows, variant, wanted in (
                (new, support.as_new(), FOR_NEW_TASKS),
                (known, support, tuple(HEADS)),
            ):
                heads = self._heads(fits[fold], variant, features, wanted)
                rows.append(_held_out(heads, variant, features, task))
            if likelihood.is_gaussian:
                features = fits[-1].features(support.design)
                heads = self._heads(fits[-1], support, features, HEADS)
                seen.append(_held_out(heads, support, features, task))
        present = z.new_tensor([name in heads for name in HEADS]) > 0
        held_out = HeldOut.join(known)
        blend = Blend.of(held_out, HeldOut.join(new), present)
        if seen:
            keys = sample.sizes.new_tensor([task.key for task in tasks])
            blend = blend.with_optimism(held_out, HeldOut.join(seen), keys)
        return Fitted(likelihood, _in_use(fits[-1], blend), blend)

    def solve(self, fitted: Fitted, tasks: Sequence[WideTask]) -> list[SolvedTask]:
        """Fit every head to each task's rows, and blend the heads."""
        likelihood, parts, blend = fitted
        solved: dict[int, SolvedTask] = {}
        for positions, support in supports(tasks, parts.frame, likelihood):
            features = parts.features(support.design)
            heads = self._heads(parts, support, features, _used(blend.known + blend.alone))
            task = torch.arange(len(positions), device=features.device)
            rows = _held_out(heads, support, features, task)
            weights = blend.for_tasks(rows, len(positions))
            scales = weights.new_ones(len(positions))
            if likelihood.is_gaussian:
                scales = blend.scales(rows, weights, support.keys)
            blended = map(Tensor.clone, _blended(heads, weights, support, features))
            solved.update(zip(positions, map(SolvedTask, blended, scales), strict=True))
        return [solved[position] for position in range(len(tasks))]

    def held_out_losses(self, fitted: Fitted, tasks: Sequence[WideTask]) -> Tensor:
        """Return ``(tasks,)``: the blend's mean loss on held-out rows, or 0 if a task has none."""
        likelihood, parts, blend = fitted
        losses = blend.known.new_zeros(len(tasks))
        for positions, support in supports(tasks, parts.frame, likelihood):
            features, task = parts.features(support.design), support.keys.new_tensor(positions)
            heads = self._heads(parts, support, features, _used(blend.known))
            rows = _held_out(heads, support, features, task)
            counts = rows.task.bincount(minlength=len(tasks)).clamp_min(1)
            losses += group_sums(rows.losses(blend.known), rows.task, len(tasks)) / counts
        return losses

    def solve_new(self, fitted: Fitted, labels: tuple[int, ...]) -> SolvedTask:
        """Return the model of a task that has these classes and no rows."""
        likelihood, parts, blend = fitted
        if counts := parts.counts:  # A label of few tasks is rare, however common it is in those.
            parts = parts._replace(
                counts=counts._replace(chances=counts.rows.sum().expand_as(counts.rows))
            )
        blank = WideTask(parts.frame.centre[None], parts.frame.centre[:1] * 0, labels, -1)
        support = Support.of([blank], parts.frame, likelihood).as_new()
        features = parts.features(support.design)
        heads = self._heads(parts, support, features, _used(blend.new))
        weights = _blended(heads, blend.new[None], support, features)[0]
        return SolvedTask(weights, weights.new_ones(()))

    def _slots(self) -> list[Slot[Any]]:
        members = self.ridge, self.frequencies, self.metric, self.borrowing
        return [self.frame, *(member.state for member in members)]

    def _heads(
        self, parts: Parts, support: Support, features: Tensor, wanted: Collection[str]
    ) -> Heads:
        """Fit the wanted heads, and any others that come with them for nothing."""
        frame, members = parts.frame, {HEADS[name].member for name in wanted}
        heads = self.ridge(parts.penalties, frame, support) if "ridge" in members else {}
        if parts.counts:
            heads |= self.frequencies(parts.counts, support)
        if parts.metric and members & {"metric", "borrowing"}:
            own = own_prototypes(parts.metric, frame, support)
            if "metric" in members:
                heads |= self.metric(parts.metric, own, frame, support)
            if parts.memory:
                heads |= self.borrowing(parts.memory, parts.metric, own, frame, support, wanted)
        if parts.shared and "shared" in members:
            heads |= self.shared(parts.shared, features, support)
        return heads


def _used(weights: Tensor) -> list[str]:
    return list(compress(HEADS, weights.tolist()))


def _temperatures(support: Support) -> Tensor:
    has_classes = support.likelihood.has_classes
    return support.design.new_tensor([h.temperature if has_classes else 1 for h in HEADS.values()])


def _by_fold(
    sample: Sample, step: int, n_rows: int, most_rows: int
) -> Iterator[tuple[int, list[int], Support]]:
    """Batch every ``step``-th task, thinned to ``most_rows``, until they have ``n_rows`` rows.

    Yields:
        The fold of a batch's tasks, their places among all that are yielded, and the batch.
    """
    tasks = sample.tasks[::step]
    totals = accumulate(min(len(task.y), most_rows) for task in tasks)
    count = max(sum(total < n_rows for total in totals) + 1, N_FOLDS)
    for first in range(N_FOLDS):
        thinned = [task.thinned(most_rows) for task in tasks[first:count:N_FOLDS]]
        for indices, support in supports(thinned, sample.frame, sample.likelihood):
            yield first * step % N_FOLDS, [first + N_FOLDS * index for index in indices], support


def _held_out(heads: Heads, support: Support, features: Tensor, task: Tensor) -> HeldOut:
    """Score each fold's held-out rows under every head. A binary task gets two columns."""
    batch, fit, row = support.held_out.nonzero(as_tuple=True)
    scores = features.new_zeros(len(row), support.targets.shape[2], len(HEADS))
    for index, name in enumerate(HEADS):
        if name in heads:
            folds = heads[name][:, : support.held_out.shape[1]]
            scores[..., index] = scores_of(features, folds)[batch, fit, row]
    scores, offsets = scores * _temperatures(support), support.means[batch, fit, 0]
    if support.likelihood.has_classes:
        scores = scores if support.likelihood.per_class else pad(scores, (0, 0, 1, 0))
        offsets = torch.zeros_like(scores[..., 0])
    return HeldOut(scores, offsets, support.y[batch, row], task[batch])


def _blended(heads: Heads, weights: Tensor, support: Support, features: Tensor) -> Tensor:
    """Return ``(B, p, columns)``: the last fit's heads under each task's weights ``(B, heads)``."""
    blended = weights.new_zeros(len(weights), features.shape[2], support.targets.shape[2])
    for name, weight in zip(HEADS, (weights * _temperatures(support)).T, strict=True):
        if name in heads:
            blended[:, : heads[name].shape[2]] += weight[:, None, None] * heads[name][:, -1]
    if support.likelihood.is_gaussian:
        blended[:, :1] += support.means[:, -1]
    return blended


def _in_use(parts: Parts, blend: Blend) -> Parts:
    """Drop the members that have no weight, so that they cost nothing and keep nothing."""
    used = {HEADS[name].member for name in _used(blend.known + blend.new)}
    return parts._replace(
        metric=parts.metric if used & {"metric", "borrowing"} else None,
        memory=parts.memory if "borrowing" in used else None,
        shared=parts.shared if "shared" in used else None,
    )
