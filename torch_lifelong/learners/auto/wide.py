"""The bank for a network's features and wide tables, as a stream: when it fits, and on what."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from torch_lifelong.core.batch import TaskBatch
from torch_lifelong.core.capabilities import Loan
from torch_lifelong.core.contrasts import Changes, predictor_contrasts
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.mixed_model import Candidates, MixedModelPosterior
from torch_lifelong.core.predictor import Asked, BatchPredictor, OneModel, Predictor, in_turn
from torch_lifelong.core.probes import Probes
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.serving import Served
from torch_lifelong.core.state.records import Slot
from torch_lifelong.core.task import Label, Task
from torch_lifelong.errors import InputError
from torch_lifelong.learners.auto.bank import Bank, RowKeeper
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.auto.wide_cache import Draw, DueFit, FitCache
from torch_lifelong.learners.wide import explanation, probing, selection
from torch_lifelong.learners.wide.members import Fitted, Members, SolvedTask
from torch_lifelong.learners.wide.prediction import TaskModel, WideTasks
from torch_lifelong.learners.wide.sample import WideTask, sample_size

MOST_RECALLED = 500  # Candidates are judged beside this many of the latest learned tasks.
# Tasks that are asked for one by one, in the order of learning, are solved up to this many at a
# time, or as many as have this many rows.
READ_AHEAD, READ_AHEAD_ROWS = 64, 2048


class Wide(Bank):
    """Holds the fitted members, or else a note of the rows that they are to be fitted on.

    Within a stream, a fit waits until a prediction needs it. Rows are only ever appended between
    draws, so the result is the same as if it had been made at once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.members, self.draw = Members(), Slot(Draw)
        self._cache = FitCache()
        self._numbers: tuple[object, dict[Label, int]] = (None, {})

    def keep(self, learner: RowKeeper, batch: TaskBatch, rows: TaskRows) -> list[int]:
        """Keep a task's rows in single precision if that loses nothing, as for a network's."""
        before = []
        for name, new in zip(batch.names, rows.split(batch.sizes), strict=True):
            old, single = learner.rows.get(name), new.x.float()
            new = new._replace(x=single) if torch.equal(single.double(), new.x) else new
            learner.rows[name] = TaskRows.join([old, new] if old else [new])
            before.append(len(old.y) if old else 0)
        return before

    def catch_up(self, learner: RowKeeper, *, final: bool) -> None:
        """Draw a sample if a fit is due. At the end of a stream, also make the fit and store it."""
        schedule = learner.schedule
        schedule.reviewed()
        if not schedule.refit_is_due(final=final):
            return
        if schedule.n_fitted != schedule.n_rows or not self.draw:
            self.outdate(learner)
        if final:
            self.members.put(self.fitted(learner))
            self.draw.clear()
        schedule.refitted(final=final)

    def outdate(self, learner: RowKeeper, positions: Tensor | None = None) -> None:
        """Drop the fit, and draw the tasks for the next one."""
        self._cache = FitCache()
        self.members.put(None)
        self.draw.clear()
        if not learner.rows:
            return
        names, drawn = learner.names, []

        def sizes(position: int) -> tuple[int, int]:
            name = names[position]
            drawn.append((position, len(learner.rows[name].y), len(learner.classes(name))))
            return drawn[-1][1:]

        order = np.random.default_rng(0).permutation(len(names))
        sample_size(map(sizes, map(int, order)), learner.n_features)
        self.draw.put(Draw(*torch.tensor(drawn, device=learner.anchor.device).T))

    def fitted(self, learner: RowKeeper) -> Fitted:
        """Return the present fit, and make it if it is still due."""
        return self._present(learner).fitted()

    def on_arrival(
        self, learner: RowKeeper, batch: TaskBatch, tasks: Callable[[], list[TaskRows]]
    ) -> Callable[[], BatchPredictor]:
        """Solve under the present fit, or under a fit of the first tasks."""
        cache = self._present(learner) if learner.names else None
        known = learner.labels

        def solve() -> BatchPredictor:
            labels = self._labels(known, batch.classes, batch.likelihood)
            pairs = zip(batch.names, tasks(), strict=True)
            wide = [_wide_task(name, rows, labels, batch.schema) for name, rows in pairs]
            if cache:
                fitted = cache.fitted()
            else:
                fitted = self.members.fit(_thinned(wide), batch.likelihood, batch.schema)
            solved = self.members.solve(fitted, wide)
            return _joined([TaskModel(fitted, batch.schema, each) for each in solved])

        return solve

    def batch_posterior(
        self, learner: RowKeeper, names: Sequence[str | None], asked: Asked
    ) -> BatchPredictor:
        """Return the means with intervals and quantiles."""
        if asked and learner.likelihood.per_class:
            raise InputError("Intervals are for regression and binary tasks.")
        fitted = self.fitted(learner)

        def predictors(some: Sequence[str | None]) -> list[Predictor]:
            models = [
                TaskModel(fitted, learner.schema, each) for each in self.solved(learner, some)
            ]
            if not asked:
                return list(models)
            return [
                model.with_intervals(asked, None if name is None else learner.rows[name].x)
                for name, model in zip(some, models, strict=True)
            ]

        if len(names) == 1:
            return OneModel(predictors(names)[0])

        def predict(x: Tensor, sizes: Sequence[int]) -> Tensor:
            blocks = [
                slice(start, start + READ_AHEAD) for start in range(0, len(names), READ_AHEAD)
            ]
            parts = zip(blocks, x.split([sum(sizes[block]) for block in blocks]), strict=True)
            return torch.cat(
                [in_turn(predictors(names[at]))(rows, sizes[at]) for at, rows in parts]
            )

        return predict

    def solve_new(
        self, learner: RowKeeper, tasks: Sequence[Task], xs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Solve tasks in batches, and predict some rows of each."""
        fitted = self.fitted(learner)
        solved = self.members.solve(fitted, [self.new_task(learner, task) for task in tasks])
        pairs = zip(solved, xs, strict=True)
        return [TaskModel(fitted, learner.schema, each)(x) for each, x in pairs]

    def freeze(self, learner: RowKeeper, names: Sequence[str]) -> Served:
        """Solve some tasks, once and for all."""
        served = [*names, None]
        columns = [self._columns(learner, name) for name in served]
        return WideTasks(
            self.fitted(learner), learner.schema, self.solved(learner, served), columns
        )

    def components(self, learner: RowKeeper) -> dict[str, Tensor]:
        """Return the slopes of the linear parts of the shared functions."""
        labels = learner.classes(None) if learner.likelihood.per_class else ()
        return explanation.components(self.fitted(learner), labels)

    def contrasts(
        self, learner: RowKeeper, names: Sequence[str], changes: Changes
    ) -> tuple[Tensor, Tensor]:
        """Return the rises at a typical row, with the variances that a task's own rows leave."""
        means, _ = predictor_contrasts(learner, names, changes)
        fitted, variances = self.fitted(learner), []
        steps = changes.ends[:, 1] - changes.ends[:, 0]
        for name, solved in zip(names, self.solved(learner, names), strict=True):
            model = TaskModel(fitted, learner.schema, solved)
            variance = model.rise_variance(learner.rows[name].x, steps)
            variances.append(variance.expand(solved.weights.shape[1], -1))
        return means, torch.cat(variances)

    def beliefs(self, learner: RowKeeper, candidates: Candidates) -> MixedModelPosterior:
        """Return a mixed model of the rows' leading axes."""
        kept = [learner.rows.get(name) for name in candidates.names]
        curvature = candidates._replace(probes=None).curvature(learner)
        xs = [None if rows is None else learner.schema.features(rows.x) for rows in kept]
        x = learner.schema.features(candidates.x)
        return selection.mixed_model(self.fitted(learner), x, curvature, xs)

    def misfit(self, learner: RowKeeper, probes: Probes) -> Tensor:
        """Return the loss per row that each candidate's held-out rows have under the bank."""
        tasks = [self.new_task(learner, task) for task in probes.tasks]
        return self.members.held_out_losses(self.fitted(learner), tasks)

    def information_gain(
        self, learner: RowKeeper, probes: Probes, targets: Probes | None
    ) -> Tensor:
        """Return what each candidate is worth to the targets, or else to all the candidates."""
        rivals = (probes.rivals or probes).tasks
        shown, aims = (
            [self.new_task(learner, task) for task in tasks]
            for tasks in (rivals, targets.tasks if targets else [])
        )
        learned = _thinned([self.task(learner, name) for name in learner.names[-MOST_RECALLED:]])
        gains = probing.gains(shown, learned, aims, learner.likelihood, learner.schema)
        positions = {id(task): position for position, task in enumerate(rivals)}
        return gains[[positions[id(task)] for task in probes.tasks]]

    def loans(self, learner: RowKeeper, name: str, count: int) -> list[Loan]:
        """Return the classes or tasks that a task has borrowed most from."""
        fitted, task = self.fitted(learner), self.task(learner, name)
        if explanation.has_codes(fitted):
            others = [
                other for other in learner.names[: explanation.MOST_COMPARED] if other != name
            ]
            own, *solved = self.solved(learner, [name, *others])
            nearest = explanation.nearest_tasks(fitted, own, solved, count)
            return [Loan(name, None, others[at], None, likeness) for at, likeness in nearest]
        names, loans = {_key(other): other for other in learner.names}, []
        for position, key, label, likeness in explanation.nearest_classes(fitted, task, count):
            numbered = learner.classes(None if learner.likelihood.per_class else names[key])
            borrower = learner.classes(name)[position]
            loans.append(Loan(name, borrower, names[key], numbered[label], likeness))
        return loans

    def task(self, learner: RowKeeper, name: str) -> WideTask:
        """Return a learned task as the members read it."""
        return _wide_task(name, learner.rows[name], self._columns(learner, name), learner.schema)

    def new_task(self, learner: RowKeeper, task: Task) -> WideTask:
        """Return a checked task as the members read it."""
        labels = self._labels(learner.labels, task.classes, task.likelihood)
        return _wide_task(task.name, TaskRows.of(task, 0), labels, learner.schema)

    def solved(self, learner: RowKeeper, names: Sequence[str | None]) -> list[SolvedTask]:
        """Solve tasks together, except for those that are cached."""
        cache = self._present(learner)

        def source(name: str | None) -> object:
            return learner.labels if name is None else learner.rows[name]

        solved = {name: task for name in names if (task := cache.get(name, source(name)))}
        missing = [name for name in dict.fromkeys(names) if name not in solved and name is not None]
        ahead = learner.names[cache.next_position : cache.next_position + READ_AHEAD]
        if missing and missing == ahead[:1]:
            totals = accumulate(len(learner.rows[name].y) for name in ahead)
            missing = ahead[: 1 + sum(1 for _ in takewhile(lambda n: n < READ_AHEAD_ROWS, totals))]
            cache.next_position += len(missing)
        for start in range(0, len(missing), READ_AHEAD):
            some = missing[start : start + READ_AHEAD]
            tasks = [self.task(learner, name) for name in some]
            solved.update(zip(some, self.members.solve(cache.fitted(), tasks), strict=True))
        if None in names and None not in solved:
            solved[None] = self.members.solve_new(cache.fitted(), self._columns(learner, None))
        for name, task in solved.items():
            cache.put(name, source(name), task)
        return [solved[name] for name in names]

    def _present(self, learner: RowKeeper) -> FitCache:
        if not (self.draw or self.members.blend):  # as the first ``learn_many`` was interrupted
            self.outdate(learner)
        source = self.draw.peek() or self.members.blend.value
        if self._cache.source is not source:
            fit = self._due(learner) if self.draw else self.members.stored(learner.likelihood)
            self._cache = FitCache(source, fit)
        return self._cache

    def _due(self, learner: RowKeeper) -> DueFit:
        tasks = []
        for position, n_rows, n_classes in torch.stack(self.draw.value, 1).tolist():
            x, y, labels, key = self.task(learner, learner.names[position])
            tasks.append(WideTask(x[:n_rows], y[:n_rows], labels[:n_classes], key))
        return DueFit(self.members, _thinned(tasks), learner.likelihood, learner.schema)

    def _columns(self, learner: RowKeeper, name: str | None) -> tuple[int, ...]:
        return self._labels(learner.labels, learner.classes(name), learner.likelihood)

    def _labels(
        self, known: Mapping[Label, None], classes: Sequence[Label], likelihood: Likelihood
    ) -> tuple[int, ...]:
        """Number a task's classes by their first arrival; or by their position, if binary."""
        if not likelihood.per_class:
            return tuple(range(len(classes)))
        source, numbers = self._numbers
        if source is not known:
            numbers = {label: number for number, label in enumerate(known)}
            self._numbers = known, numbers
        return tuple(numbers.get(label, len(numbers) + at) for at, label in enumerate(classes))


def _key(name: str) -> int:
    return zlib.crc32(ascii(name).encode())


def _wide_task(name: str, rows: TaskRows, labels: tuple[int, ...], schema: Schema) -> WideTask:
    return WideTask(schema.features(rows.x), rows.y, labels, _key(name))


def _thinned(tasks: Sequence[WideTask]) -> list[WideTask]:
    sizes = ((len(task.y), len(task.labels)) for task in tasks)
    limits = sample_size(sizes, tasks[0].x.shape[1])
    return [task.thinned(most) for task, most in zip(tasks, limits, strict=False)]


def _joined(models: Sequence[Predictor]) -> BatchPredictor:
    return OneModel(models[0]) if len(models) == 1 else in_turn(models)
