"""Ridge regression in a metric that is learned by one gradient step per task."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.errors import require_positive
from torch_lifelong.learners.base import Learner, Predictor
from torch_lifelong.learners.linear import Linear, average_task, frame_of
from torch_lifelong.learners.records import Records, Slot
from torch_lifelong.numerics.frame import TINY, Frame
from torch_lifelong.numerics.metric import metric_gradient, metric_slopes, project_trace
from torch_lifelong.numerics.ridge import with_intercept
from torch_lifelong.numerics.summary import Summary, merge, summarise
from torch_lifelong.tasks.task import Task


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
        self.frame = Slot(Frame)
        self.metric = Slot(_Metric)
        self.summaries = Records(Summary)

    def fit_task(self, task: Task) -> tuple[Predictor, Summary]:
        """Summarise the task, and solve it in the averaged metric."""
        frame = frame_of(task).merge(self.frame.peek())
        summary = merge(self.summaries.get(task.name), summarise(task.x, task.targets()))
        return self._fit(frame, summary), summary

    def absorb(self, task: Task, lesson: Summary) -> None:
        """Take one projected step against the gradient of the task's training error."""
        frame = frame_of(task).merge(self.frame.peek())
        metric, (design, response) = self._metric(frame), frame.place(lesson)
        target = response[1:] * (frame.variance[-1] + TINY).rsqrt()
        gradient = metric_gradient(metric.latest, design[1:, 1:], target, lesson.n_rows)
        travelled = torch.hypot(metric.travelled, gradient.norm())
        size = self.step / (self.penalty * (travelled + 1e-12))
        latest = project_trace(metric.latest - size * gradient, 1 / self.penalty)
        average = torch.lerp(metric.average, latest, 1 / (self.n_updates + 2))
        self.frame.put(frame)
        self.metric.put(_Metric(latest, average, travelled))
        self.summaries[task.name] = lesson

    def shared_size(self, width: int, columns: int) -> int:
        """Count the metrics, a gradient and their spectrum."""
        return 6 * width**2

    def predictor(self, name: str | None) -> Linear:
        """Solve the task in today's metric; with no task, return the average task."""
        if name is None:
            return average_task(self, self.predictor)
        return self._fit(self.frame.value, self.summaries[name])

    def components(self) -> dict[str, Tensor]:
        """Return the metric's main axes, each as long as the root of its share of the trace."""
        values, vectors = torch.linalg.eigh(self.metric.value.average * self.penalty)
        axes = (vectors * values.clamp_min(0).sqrt()).flip(1).T[:5]
        return {f"axis {rank}": axis for rank, axis in enumerate(axes, 1)}

    def _metric(self, frame: Frame) -> _Metric:
        if metric := self.metric.peek():
            return metric
        even = frame.mean.new_ones(frame.width).diag() / (self.penalty * max(frame.width, 1))
        return _Metric(even, even, even.new_zeros(()))

    def _fit(self, frame: Frame, summary: Summary) -> Linear:
        design, response = frame.place(summary)
        metric = self._metric(frame).average
        slopes = metric_slopes(metric, design[1:, 1:], response[1:], summary.n_rows)
        return Linear(frame, with_intercept(design, response, slopes), "regression")
