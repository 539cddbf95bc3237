"""What the batch learners have in common: keeping tasks, and deciding when to fit them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.linear import Linear, average_weights, moments_of
from torch_lifelong.core.predictor import Predictor, no_grad_or_autocast
from torch_lifelong.core.state.records import Record, Records, Slot
from torch_lifelong.core.task import Task
from torch_lifelong.errors import require_count, require_positive
from torch_lifelong.learners.batch.quadratics import LogLosses, Quadratics, ridge_slopes, settle
from torch_lifelong.numerics.moments import Moments
from torch_lifelong.numerics.ridge import fit_classifier, fit_regression
from torch_lifelong.numerics.summary import Summary, merge, summarise

# A refit starts afresh once the tasks have grown by this factor, as a start from few tasks may
# have lost components that more would support.
RESTART = 1.25
Losses = Quadratics | LogLosses


class _Progress(NamedTuple):
    fitted: Tensor  # () the number of updates at the last fit
    started: Tensor  # () and at the last one that started afresh
    average: Tensor  # (p, 1) the tasks' mean weights then


class BatchLearner(Learner[Summary], Generic[Record]):
    """A learner that alternates between all tasks' weights and a record that they share.

    A subclass writes ``start``, ``improve`` and ``weights`` for quadratic losses. Binary tasks
    are served by expanding their log loss afresh at each round. Until the first fit, tasks are
    solved alone.

    Cost: it keeps a summary of each regression task and the rows of each binary one. A round
    of fitting takes time in proportion to the number of tasks.
    """

    kinds = ("regression", "binary")
    settings = ("batch_within_batch", "batch_within_online")
    keeps_rows = True

    def __init__(
        self, shared: type[Record], setting: str | None, tolerance: float, max_rounds: int
    ) -> None:
        super().__init__()
        self.check_setting(setting)
        require_positive("tolerance", tolerance)
        require_count("max_rounds", max_rounds)
        self.setting, self.tolerance, self.max_rounds = setting, tolerance, max_rounds
        self.tasks = Records(Summary)
        self.frame = Slot(Moments)  # of all rows
        self.fitted_frame = Slot(Moments)  # those that `shared` is standardised by
        self.shared = Slot(shared)
        self.progress = Slot(_Progress)

    @abstractmethod
    def start(self, tasks: Quadratics, slopes: Tensor) -> Record:
        """Guess what is shared from each task's own slopes ``(tasks, d, 1)``."""

    @abstractmethod
    def improve(self, shared: Record, tasks: Quadratics) -> tuple[Record, Tensor]:
        """Take one round; return what is shared then, and the weights ``(tasks, p, 1)``."""

    @abstractmethod
    def weights(self, shared: Record, tasks: Quadratics) -> Tensor:
        """Solve tasks with ``shared`` fixed, for their weights ``(tasks, p, 1)``."""

    def working_moments(self, moments: Moments) -> Moments:
        """Return the moments to standardise by, given those of all rows."""
        return moments

    def fit_task(self, task: Task) -> tuple[Predictor, Summary]:
        """Solve the task on the last fit."""
        old = self.tasks.get(task.name)
        if task.likelihood.is_gaussian:
            kept = merge(old, summarise(task.x, task.targets()))
        else:
            rows = pad(torch.cat([task.x, task.targets()], 1), (1, 0), value=1.0)
            rows = rows if old is None else torch.cat([old.rows, rows])
            kept = Summary(torch.zeros_like(rows[0, 1:]), rows, rows.new_tensor(len(rows)))
        moments = self.fitted_frame.peek() or moments_of(task).merge(self.frame.peek())
        shared = self.shared.peek()
        return lambda x: self._solve(kept, task.likelihood, moments, shared)(x), kept

    def absorb(self, task: Task, statistics: Summary) -> None:
        """Keep the task, and refit if the setting asks for that."""
        moments = moments_of(task).merge(self.frame.peek())
        if self.setting == "batch_within_online":
            tasks = dict(self.tasks.items()) | {task.name: statistics}
            self._refit(tasks.values(), task.likelihood, moments, self.n_updates + 1)
        self.frame.put(moments)
        self.tasks[task.name] = statistics

    def consolidate(self) -> None:
        """Fit all tasks, unless that has been done since the last one came."""
        if self.kind and not self.is_fitted:
            with no_grad_or_autocast(self.anchor.device):
                self._refit(self.tasks.values(), self.likelihood, self.frame.value, self.n_updates)

    @property
    def is_fitted(self) -> bool:
        """Whether the last fit saw every task."""
        progress = self.progress.peek()
        return progress is not None and int(progress.fitted) == self.n_updates

    def predictor(self, name: str | None) -> Linear:
        """Solve a task on the last fit; with no task, return the average task."""
        moments, shared = self.fitted_frame.peek() or self.frame.value, self.shared.peek()
        if name is not None:
            return self._solve(self.tasks[name], self.likelihood, moments, shared)
        if progress := self.progress.peek():
            return Linear(moments, progress.average, self.likelihood)
        weights = average_weights(self, lambda known: self.predictor(known).weights)
        return Linear(moments, weights, self.likelihood)

    def _solve(
        self, task: Summary, likelihood: Likelihood, moments: Moments, shared: Record | None
    ) -> Linear:
        if shared is not None:
            losses = _losses([task], likelihood, moments)
            weights = _solved(losses, lambda tasks: self.weights(shared, tasks))[0]
        elif likelihood.is_gaussian:
            weights = fit_regression(task, moments)
        else:
            weights = fit_classifier(task.rows[:, 1:-1], task.rows[:, -1:], moments)
        return Linear(moments, weights, likelihood)

    def _refit(
        self, kept: Iterable[Summary], likelihood: Likelihood, moments: Moments, n_updates: int
    ) -> None:
        moments = self.working_moments(moments)
        losses, progress = _losses(kept, likelihood, moments), self.progress.peek()
        if progress and n_updates < RESTART * progress.started:
            shared, started = self.shared.value, progress.started
            weights = _solved(losses, lambda tasks: self.weights(shared, tasks))
        else:
            weights = _solved(losses, _alone)
            shared = self.start(losses.about(weights), weights[:, 1:])
            started = weights.new_tensor(n_updates)

        def take_round(tasks: Quadratics) -> Tensor:
            nonlocal shared
            shared, improved = self.improve(shared, tasks)
            return improved

        weights = settle(
            losses, take_round, weights, tolerance=self.tolerance, max_steps=self.max_rounds
        )
        self.fitted_frame.put(moments)
        self.shared.put(shared)
        self.progress.put(_Progress(weights.new_tensor(n_updates), started, weights.mean(0)))


def _losses(tasks: Iterable[Summary], likelihood: Likelihood, moments: Moments) -> Losses:
    return (Quadratics if likelihood.is_gaussian else LogLosses).of(list(tasks), moments)


def _solved(losses: Losses, solve: Callable[[Quadratics], Tensor]) -> Tensor:
    steps = 1 if isinstance(losses, Quadratics) else 50
    return settle(losses, solve, None, tolerance=1e-6, max_steps=steps)


def _alone(tasks: Quadratics) -> Tensor:
    penalty = max(tasks.factor.shape[-1], 1) / (10 if tasks.regression else tasks.variance)
    return tasks.with_intercept(ridge_slopes(tasks.factor, tasks.target, penalty))
