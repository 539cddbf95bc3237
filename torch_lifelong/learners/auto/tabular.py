"""The bank for tables: an ensemble of mixed models and boosted trees."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.batch import MOST_TASKS, TaskBatch
from torch_lifelong.core.contrasts import Changes
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.mixed_model import Candidates, MixedModelPosterior
from torch_lifelong.core.predictor import Asked, BatchPredictor, OneModel
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.serving import Served
from torch_lifelong.core.state.records import Records
from torch_lifelong.core.task import Task
from torch_lifelong.errors import InputError
from torch_lifelong.learners.auto import effects, solving
from torch_lifelong.learners.auto.bank import Bank, RowKeeper
from torch_lifelong.learners.auto.basis import Basis
from torch_lifelong.learners.auto.classes import BINARY, ClassEnsembles, Fitted
from torch_lifelong.learners.auto.ensemble import Ensemble, Stack
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.refit import refit
from torch_lifelong.learners.auto.rows import TaskRows, choose, drawn, undrawn
from torch_lifelong.learners.auto.schedule import MOST_REVIEWED_TASKS, have_moved
from torch_lifelong.learners.auto.selection import beliefs_of
from torch_lifelong.learners.auto.serving import SolvedTasks
from torch_lifelong.learners.auto.trees import Forest
from torch_lifelong.notices import warn

CACHED_HEADS = 256
SHOWN_CLASSES = 8  # ``components`` describes this many classes.


class Tabular(Bank):
    """Holds the ensemble's parts. It takes every role, and targets with few classes."""

    def __init__(self) -> None:
        super().__init__()
        self.basis, self.stack = Records(Basis, shared=True), Records(Stack, shared=True)
        self.members, self.forests = Records(Member, shared=True), Records(Forest, shared=True)
        # A cache, which is not saved. Each entry holds what it was made from.
        self._solved: OrderedDict[str, tuple[Stack, TaskRows, Any]] = OrderedDict()

    def keep(self, learner: RowKeeper, batch: TaskBatch, rows: TaskRows) -> list[int]:
        """Add rows to the learner's, and return how many each task had before."""
        return learner.rows.extend_many(batch.names, rows, batch.sizes)

    def catch_up(self, learner: RowKeeper, *, final: bool) -> None:
        """Review the new rows of known tasks, and refit if they or the rows' growth call for it."""
        schedule = learner.schedule
        is_due = schedule.refit_is_due(final=final)
        if schedule.review_is_due(final=final):
            latest = list(schedule.unreviewed.items())[-MOST_REVIEWED_TASKS:]
            tasks = [(learner.rows[name], start) for name, start in latest]
            ensemble = self._ensemble(learner)
            if isinstance(ensemble, Ensemble) and have_moved(ensemble, tasks):
                _begin_regime(learner)
                is_due = True
            schedule.reviewed()
        if not is_due:
            return
        n_classes = len(learner.labels)
        schema, sample = learner.schema, _sample(learner)
        others = []
        if schema.coded and sum(len(task.y) for task in sample) < schedule.n_rows:
            others = undrawn(schema, sorted(learner.rows.values(), key=TaskRows.rank))
        fitted = _fit(schema, learner.likelihood, n_classes, sample, not final, others)
        self._put(dict(zip(_prefixes(learner.likelihood, n_classes), _parts(fitted), strict=True)))
        schedule.refitted(final=final)

    def outdate(self, learner: RowKeeper, positions: Tensor | None = None) -> None:
        """Drop the solved heads. The ensemble reads any new features from its next refit on."""
        self._solved = OrderedDict()
        if positions is not None:
            bases = self.basis.items()
            self.basis.reset(
                {k: basis.widened(positions, learner.n_features) for k, basis in bases}
            )
        if not learner.rows:
            self._put({})

    def on_arrival(
        self, learner: RowKeeper, batch: TaskBatch, tasks: Callable[[], list[TaskRows]]
    ) -> Callable[[], BatchPredictor]:
        """Solve under the present ensemble, or under a quick one of the first tasks."""
        n_classes = len(batch.classes)
        fitted = self._ensemble(learner, n_classes) if self.stack else None

        def solve() -> BatchPredictor:
            rows, schema = tasks(), batch.schema
            ensemble = fitted or _fit(
                schema, batch.likelihood, n_classes, drawn(schema, rows), True
            )
            return solving.predictor(ensemble, rows)

        return solve

    def batch_posterior(
        self, learner: RowKeeper, names: Sequence[str | None], asked: Asked
    ) -> BatchPredictor:
        """Return the means with intervals and quantiles, solving some tasks' heads at a time."""
        if asked and learner.likelihood.per_class:
            raise InputError("Intervals are for regression and binary tasks.")
        ensemble = self._ensemble(learner)
        if len(names) == 1:
            heads = self._heads(learner, ensemble, names[0])
            return OneModel(partial(solving.predict_task, ensemble, heads, asked))

        def predict(x: Tensor, sizes: Sequence[int]) -> Tensor:
            xs = x.split(list(sizes))
            predictions: dict[int, Tensor] = {}
            known = [(index, name) for index, name in enumerate(names) if name is not None]
            for start in range(0, len(known), MOST_TASKS):
                indices, known_names = zip(*known[start : start + MOST_TASKS], strict=True)
                rows, counts = learner.rows.joined(known_names)
                tasks, task_xs = rows.split(counts), [xs[index] for index in indices]
                values = solving.solve_and_predict(ensemble, tasks, task_xs, asked)
                predictions.update(zip(indices, values, strict=True))
            if new := [index for index, name in enumerate(names) if name is None]:
                new_rows = torch.cat([xs[index] for index in new])
                joined = solving.predict_task(ensemble, None, asked, new_rows)
                predictions.update(zip(new, joined.split([sizes[i] for i in new]), strict=True))
            return torch.cat([predictions[index] for index in range(len(names))])

        return predict

    def solve_new(
        self, learner: RowKeeper, tasks: Sequence[Task], xs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Solve tasks in batches, and predict some rows of each."""
        rows = [TaskRows.of(task, learner.schedule.regime) for task in tasks]
        ensemble = self._ensemble(learner, max(len(task.classes) for task in tasks))
        return solving.solve_and_predict(ensemble, rows, xs, Asked())

    def freeze(self, learner: RowKeeper, names: Sequence[str]) -> Served:
        """Solve the heads of some tasks, once and for all."""
        return SolvedTasks(self._ensemble(learner), [learner.rows[name] for name in names])

    def components(self, learner: RowKeeper) -> dict[str, Tensor]:
        """Return how a new task's prediction rises over one standard deviation, on average."""
        basis, x = _parts(self._ensemble(learner))[0].basis, TaskRows.join(_sample(learner)).x
        x, steps = x[:: len(x) // 64 + 1], x.new_zeros(x.shape[1])
        is_given = basis.used < len(steps)  # and not the indicator of a gap
        steps[basis.used[is_given]] = basis.units[1, is_given] / 2
        steps[list(learner.schema.coded)] = 0
        is_moved = (steps != 0) | (torch.arange(len(steps), device=x.device) == 0)
        moved = x + torch.stack([steps.diag(), -steps.diag()])[:, is_moved, None]
        means = learner.predictor(None)(moved.flatten(0, 2)).view(*moved.shape[:3], -1)
        above, below = (means.logit() if learner.likelihood.has_classes else means).mean(2)
        names = ["mean"]
        if learner.likelihood.per_class:
            names = [f"mean of {label}" for label in learner.labels][:SHOWN_CLASSES]
        rises = x.new_zeros(len(steps), above.shape[1]).index_put((is_moved,), above - below)
        return dict(zip(names, rises.T, strict=False))

    def contrasts(
        self, learner: RowKeeper, names: Sequence[str], changes: Changes
    ) -> tuple[Tensor, Tensor]:
        """Return the rises in the ensemble's predictions, averaged over each task's rows."""
        tasks, seen = [learner.rows[name] for name in names], TaskRows.join(_sample(learner)).x
        rises = effects.contrasts(self._ensemble(learner), tasks, changes, seen, len(learner.rows))
        return rises[0], rises[1]

    def beliefs(self, learner: RowKeeper, candidates: Candidates) -> MixedModelPosterior:
        """Return the simplest member's posterior, with curvatures at the ensemble's means."""
        kept = list(map(learner.rows.get, candidates.names))
        xs = [*candidates.x.split(candidates.sizes), *(rows.x for rows in kept if rows)]
        sizes = [len(x) for x in xs]
        if learner.likelihood.is_gaussian:  # whose curvature is the same at any mean
            means = candidates.x.new_ones(sum(sizes))
        else:
            names = [name if name in learner.rows else None for name in candidates.names]
            known = [name for name in names if name is not None]
            means = learner.batch_predictor([*names, *known])(torch.cat(xs), sizes)
        ensemble = self._ensemble(learner)
        assert isinstance(ensemble, Ensemble)
        return beliefs_of(ensemble, candidates, kept, means)

    def _put(self, by_prefix: Mapping[str, Ensemble]) -> None:
        """Hold the parts of some ensembles, under names that begin with each one's prefix."""
        pairs = by_prefix.items()
        self.basis.reset({prefix: part.basis for prefix, part in pairs})
        self.stack.reset({prefix: part.stack for prefix, part in pairs})
        self.members.reset({p + k: v for p, part in pairs for k, v in part.members.items()})
        self.forests.reset({p + k: v for p, part in pairs for k, v in part.forests.items()})

    def _ensemble(self, learner: RowKeeper, n_classes: int = 0) -> Fitted:
        """Return the present ensemble, for the learner's classes or for ``n_classes``."""
        if not self.stack:  # as the first ``learn_many`` was interrupted
            learner.consolidate()
        likelihood = BINARY if learner.likelihood.per_class else learner.likelihood

        def part(prefix: str) -> Ensemble:
            members, forests = _named(self.members, prefix), _named(self.forests, prefix)
            parts = self.basis[prefix], members, forests, self.stack[prefix]
            return Ensemble(learner.schema, likelihood, *parts, learner.schedule.regime)

        if learner.likelihood.per_class:
            return ClassEnsembles(list(map(part, self.stack)), n_classes or len(learner.labels))
        return part("")

    def _heads(self, learner: RowKeeper, ensemble: Fitted, name: str | None) -> Any:
        """Solve a task's heads, unless they are among the last ``CACHED_HEADS`` asked for."""
        if name is None:
            return None
        heads, rows = self._solved, learner.rows[name]
        entry, stack = heads.pop(name, None), _parts(ensemble)[0].stack
        if entry is None or entry[0] is not stack or entry[1] is not rows:
            entry = stack, rows, next(solving.solve(ensemble, [rows]))[1]
        heads[name] = entry
        if len(heads) > CACHED_HEADS:
            heads.popitem(last=False)
        return entry[2]


def _fit(
    schema: Schema,
    likelihood: Likelihood,
    n_classes: int,
    tasks: Sequence[TaskRows],
    quick: bool,
    others: Sequence[TaskRows] = (),
) -> Fitted:
    if likelihood.per_class:
        return ClassEnsembles.fit(schema, n_classes, tasks, quick=quick, others=others)
    return refit(schema, likelihood, tasks, quick=quick, others=others)


def _parts(fitted: Fitted) -> list[Ensemble]:
    return [fitted] if isinstance(fitted, Ensemble) else fitted.by_class


def _prefixes(likelihood: Likelihood, n_classes: int) -> list[str]:
    return [f"class {index}/" for index in range(n_classes)] if likelihood.per_class else [""]


def _named(records: Records[Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): records[key] for key in records if key.startswith(prefix)}


def _sample(learner: RowKeeper) -> list[TaskRows]:
    """Draw the rows for a refit, with only their tasks in memory at a time."""
    kept, schema = learner.rows, learner.schema
    ranks = {name: rows.rank() for name, rows in kept.items()}
    names = sorted(ranks, key=ranks.__getitem__)
    chosen, most = choose([int(ranks[name][0]) for name in names])
    return [kept[names[at]].in_order(schema).thinned(schema, most, at) for at in chosen]


def _begin_regime(learner: RowKeeper) -> None:
    """Put the unreviewed rows in a new regime, which stands in for a time if there is none."""
    schedule = learner.schedule
    warn(
        "regime_change",
        f"The targets of the latest {schedule.n_unreviewed:,} rows are far from what their "
        "tasks' earlier rows predict. The model follows that as a lasting change.",
    )
    schedule.regime += 1
    for name, start in schedule.unreviewed.items():
        rows = learner.rows[name]
        regime = rows.regime.clone()
        regime[start:] = schedule.regime
        learner.rows[name] = rows._replace(regime=regime)
