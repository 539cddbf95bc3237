"""Ridge regression in a metric that is learned by one gradient step per task."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.linear import Linear, average_weights, moments_of
from torch_lifelong.core.predictor import Predictor
from torch_lifelong.core.state.records import Records, Slot
from torch_lifelong.core.task import Task
from torch_lifelong.errors import require_positive
from torch_lifelong.numerics.linalg import cholesky
from torch_lifelong.numerics.moments import TINY, Moments
from torch_lifelong.numerics.ridge import with_intercept
from torch_lifelong.numerics.summary import Summary, merge, summarise


class _Metric(NamedTuple):
    latest: Tensor  # (d, d)
    average: Tensor  # (d, d)
    travelled: Tensor  # () the root of the gradients' summed squares


class IncrementalRidge(Learner[Summary]):
    """Each task is a ridge regression in a shared metric, which widens the directions in use.

    Use it for regression tasks that lie near a subspace of unknown size. The metric is
    semidefinite with a trace of at most ``1 / penalty``, over standardised features, and
    predictions use the average of its iterates.

    Cost: it keeps a summary per task and no rows. Each task takes one ``d x d`` eigendecomposition.

    Reference: Denevi, Ciliberto, Stamos and Pontil, "Incremental learning-to-learn with
    statistical guarantees" (2018).

    Args:
        penalty: Higher shrinks every task more.
        step: ``c`` in the step ``c / sqrt(t)``, in units of the trace over the typical gradient.

    >>> learner = IncrementalRidge(penalty=0.01)
    >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 1.0], [1.0, 3.0]])
    >>> for size in (1, 3, 2, 4):
    ...     _ = learner.learn(Task(f"size {size}", x, size * (x[:, 0] - x[:, 1])))
    >>> learner.predict("size 4", [[1, 0]]).round().tolist()
    [4.0]
    """

    kinds = ("regression",)

    def __init__(self, penalty: float = 0.1, step: float = 1.0) -> None:
        super().__init__()
        require_positive("penalty", penalty)
        require_positive("step", step)
        self.penalty, self.step = penalty, step
        self.frame = Slot(Moments)
        self.metric = Slot(_Metric)
        self.summaries = Records(Summary)

    def fit_task(self, task: Task) -> tuple[Predictor, Summary]:
        """Summarise the task, and solve it in the averaged metric."""
        moments = moments_of(task).merge(self.frame.peek())
        summary = merge(self.summaries.get(task.name), summarise(task.x, task.targets()))
        return self._fit(moments, summary), summary

    def absorb(self, task: Task, statistics: Summary) -> None:
        """Take one projected step against the gradient of the task's training error."""
        moments = moments_of(task).merge(self.frame.peek())
        metric, (design, response) = self._metric(moments), moments.standardise(statistics)
        target = response[1:] * (moments.variance[-1] + TINY).rsqrt()
        gradient = metric_gradient(metric.latest, design[1:, 1:], target, statistics.n_rows)
        travelled = torch.hypot(metric.travelled, gradient.norm())
        size = self.step / (self.penalty * (travelled + 1e-12))
        latest = project_trace(metric.latest - size * gradient, 1 / self.penalty)
        average = torch.lerp(metric.average, latest, 1 / (self.n_updates + 2))
        self.frame.put(moments)
        self.metric.put(_Metric(latest, average, travelled))
        self.summaries[task.name] = statistics

    def shared_size(self, n_features: int, columns: int) -> int:
        """Count the metrics, a gradient and their spectrum."""
        return 6 * n_features**2

    def predictor(self, name: str | None) -> Linear:
        """Solve the task in today's metric; with no task, return the average task."""
        if name is None:
            weights = average_weights(self, lambda known: self.predictor(known).weights)
            return Linear(self.frame.value, weights, self.likelihood)
        return self._fit(self.frame.value, self.summaries[name])

    def components(self) -> dict[str, Tensor]:
        """Return the metric's main axes, each as long as the root of its share of the trace."""
        values, vectors = torch.linalg.eigh(self.metric.value.average * self.penalty)
        axes = (vectors * values.clamp_min(0).sqrt()).flip(1).T[:5]
        return {f"axis {rank}": axis for rank, axis in enumerate(axes, 1)}

    def _metric(self, moments: Moments) -> _Metric:
        if metric := self.metric.peek():
            return metric
        d = moments.n_features
        even = moments.mean.new_ones(d).diag() / (self.penalty * max(d, 1))
        return _Metric(even, even, even.new_zeros(()))

    def _fit(self, moments: Moments, summary: Summary) -> Linear:
        design, response = moments.standardise(summary)
        metric = self._metric(moments).average
        slopes = metric_slopes(metric, design[1:, 1:], response[1:], summary.n_rows)
        return Linear(moments, with_intercept(design, response, slopes), self.likelihood)


def metric_slopes(metric: Tensor, factor: Tensor, target: Tensor, n_rows: Tensor) -> Tensor:
    """Return ``D X' M^-1 y`` ``(d, 1)``, for ``(d, d)``, ``(r, d)`` and ``(r, 1)``."""
    root = cholesky(factor @ metric @ factor.T, n_rows)
    return metric @ (factor.T @ torch.cholesky_solve(target, root))


def metric_gradient(metric: Tensor, factor: Tensor, target: Tensor, n_rows: Tensor) -> Tensor:
    """Return the gradient ``(d, d)`` of that fit's mean squared error, ``n |M^-1 y|^2``."""
    root = cholesky(factor @ metric @ factor.T, n_rows)
    once = torch.cholesky_solve(target, root)
    half = (factor.T @ once) @ (factor.T @ torch.cholesky_solve(once, root)).T
    return -n_rows * (half + half.T)


def project_trace(matrix: Tensor, trace: float) -> Tensor:
    """Return the nearest semidefinite matrix whose trace is at most ``trace``."""
    if not matrix.numel():
        return matrix
    values, vectors = torch.linalg.eigh(matrix)
    excess = values.flip(0).cumsum(0) - trace
    shift = (excess / torch.ones_like(values).cumsum(0)).max().clamp_min(0)
    return (vectors * (values - shift).clamp_min(0)) @ vectors.T
