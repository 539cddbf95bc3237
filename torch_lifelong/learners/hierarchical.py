"""The default learner: a random-coefficients model, learned one task at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.learners.base import Learner, Predictor, evaluate, plain_arithmetic
from torch_lifelong.learners.linear import frame_of
from torch_lifelong.learners.posterior import Posterior
from torch_lifelong.learners.records import Records, Slot
from torch_lifelong.learners.refresh import Member, label_means, refresh
from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.logistic import extend_summary
from torch_lifelong.numerics.population import Population, log_evidence, marginalise
from torch_lifelong.numerics.summary import Summary, merge, summarise
from torch_lifelong.tasks.task import Kind, Label, Task

FIRST_STEPS = 12


class _Lesson(NamedTuple):
    frame: Frame  # of the new rows alone
    summary: Summary  # of all of the task's rows


class _Cursor(NamedTuple):
    position: Tensor


class Hierarchical(Learner[_Lesson]):
    """Each task's weights are a draw from a Gaussian whose mean and covariance are learned.

    Start here: there is nothing to tune, results do not depend on the units of the data, and it
    gives intervals and predicts for tasks that it has never seen. A task's model is its
    posterior under today's prior, so old tasks improve as new ones arrive.

    Cost: it keeps no rows, only a summary of at most ``d + 2`` rows' size per task. Time per
    task does not grow with the number of tasks.

    Reference: Laird and Ware, "Random-effects models for longitudinal data" (1982).

    Args:
        refresh: How many task summaries each update re-reads.

    >>> learner = Hierarchical()
    >>> for level in range(5):
    ...     _ = learner.learn(Task(str(level), [[0], [1], [2]], [level, level + 2, level + 4]))
    >>> _ = learner.learn(Task("one row", [[0]], [3]))
    >>> learner.predict("one row", [[2]]).round().tolist()
    [7.0]
    """

    def __init__(self, refresh: int = 16) -> None:
        super().__init__()
        require_count("refresh", refresh, least=2)
        self.refresh = refresh
        self.frame = Slot(Frame)
        self.population = Slot(Population)
        self.cursor = Slot(_Cursor)
        self.summaries = Records(Summary)
        self.means = Records(Summary)  # per label: the evidence on its mean, and its task count

    def fit_task(self, task: Task) -> tuple[Predictor, _Lesson]:
        """Summarise the task, and find its posterior under the present prior."""
        own = frame_of(task)
        frame = own.merge(self.frame.peek())
        labels = _labels(task.kind, task.classes)
        old = self.summaries.get(task.name)
        population = self.population.peek()
        first = population is None
        population = population or Population.initial(frame, task.kind == "regression")
        mean, doubt = self._prior(frame, population, labels)
        spread = population.spread() + doubt
        if task.kind == "regression":
            summary = summarise(task.x, task.targets())
            summary = summary if old is None else merge(old, summary, frame.width)
        else:
            root = cholesky(spread.clone(), 1e-12)
            summary = extend_summary(old, task.x, task.targets(), frame, mean, root)
        if first:
            population, _ = self._refit(task, frame, population, [Member(summary, labels)])
            mean, doubt = self._prior(frame, population, labels)
            spread = population.spread() + doubt
        posterior = Posterior(frame, summary, mean, spread, None, population.noise, task.kind)
        return posterior, _Lesson(own, summary)

    def absorb(self, task: Task, lesson: _Lesson) -> None:
        """Keep the summary, and re-estimate the prior from it and a few older ones."""
        frame = lesson.frame.merge(self.frame.peek())
        member = Member(lesson.summary, _labels(task.kind, task.classes))
        population = self.population.peek()
        if population is None:
            population = Population.initial(frame, task.kind == "regression")
        elif task.name not in self:
            mean, doubt = self._prior(frame, population, member.labels)
            rows = marginalise(*frame.place(member.summary), population.spreads + doubt)
            evidence = population.evidence + log_evidence(rows, mean, population.noise)
            population = population._replace(evidence=evidence - evidence.max())

        start = int(self.cursor.value.position) if self.names else 0
        turns = range(start, start + min(self.refresh - 1, len(self.names)))
        older = [self.names[turn % len(self.names)] for turn in turns]
        members = [member] + [
            Member(self.summaries[name], _labels(task.kind, self.classes(name)))
            for name in older
            if name != task.name
        ]
        population, means = self._refit(task, frame, population, members)

        self.frame.put(frame)
        self.population.put(population)
        self.cursor.put(_Cursor(task.y.new_tensor(turns.stop % max(len(self.names), 1))))
        self.summaries[task.name] = lesson.summary
        for label, summary in means.items():
            self.means[label] = summary

    def predictor(self, name: str | None) -> Posterior:
        """Return the task's posterior under today's prior, or the prior itself."""
        frame, population = self.frame.value, self.population.value
        mean, doubt = self._prior(frame, population, _labels(self.kind, self.classes(name)))
        summary = None if name is None else self.summaries[name]
        spread = population.spread()
        return Posterior(frame, summary, mean, spread, doubt, population.noise, self.kind)

    def predict_interval(
        self, name: str | None, x: Any, level: float = 0.9
    ) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends ``(n,)`` of a central predictive interval.

        For regression it holds a new row's target with probability ``level``. For a binary
        task it holds the probability of the positive class.
        """
        require(0 < level < 1, "level", level, "between 0 and 1")
        self._require(name)
        if self.kind == "multiclass":
            raise InputError("Intervals are for regression and binary tasks.")
        with plain_arithmetic(self.anchor.device):
            posterior = self.predictor(name)
        ends = evaluate(
            lambda rows: posterior.interval(rows, level), x, self.n_features, self.anchor.device
        )
        return ends[0], ends[1]

    def components(self) -> dict[str, Tensor]:
        """Return the mean slopes, and the main directions in which tasks' slopes differ."""
        frame, population = self.frame.value, self.population.value
        classes = self.classes(None)[:8]
        mean, _ = self._prior(frame, population, _labels(self.kind, classes))
        names = [f"mean of {label}" for label in classes] if self.kind == "multiclass" else ["mean"]
        found = dict(zip(names, mean[1:].T, strict=True))
        spread = population.spread()[1:, 1:] * population.noise
        found["spread"] = spread.diagonal().sqrt()
        variances, directions = torch.linalg.eigh(spread)
        for rank in range(1, min(3, frame.width) + 1):
            if variances[-rank] > 1.5 * variances.median():
                found[f"direction {rank}"] = directions[:, -rank] * variances[-rank].sqrt()
        return found

    def _prior(
        self, frame: Frame, population: Population, labels: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Return the labels' means ``(p, columns)`` and their average covariance ``(p, p)``."""
        means, doubts = label_means(frame, population, [self.means.get(name) for name in labels])
        return means.T, doubts.mean(0)

    def _refit(
        self, task: Task, frame: Frame, population: Population, members: list[Member]
    ) -> tuple[Population, dict[str, Summary]]:
        """Refresh the population from ``members``, the first of which is ``task``."""
        before = _labels(task.kind, self.classes(task.name)) if task.name in self else ()
        arrivals = set(members[0].labels) - set(before)
        n_tasks = len(self.names) + (task.name not in self)
        # While all tasks fit in one batch the prior is still far from settled, so iterate.
        steps = max(FIRST_STEPS // (self.n_updates + 1), 1)
        for _ in range(steps):
            population, means = refresh(
                frame, population, members, self.means, arrivals, n_tasks, task.kind == "regression"
            )
        return population, means


def _labels(kind: Kind | None, classes: tuple[Label, ...]) -> tuple[str, ...]:
    """Name the columns: each has its own mean, matched by this name across tasks."""
    return tuple(map(repr, classes)) if kind == "multiclass" else ("",)
