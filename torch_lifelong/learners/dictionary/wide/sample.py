"""The tasks that a revision learns from, as one matrix of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.learners.dictionary.shared_basis import slope_rows
from torch_lifelong.learners.dictionary.wide.labels import contrast_gram, within_classes
from torch_lifelong.learners.dictionary.wide.metric import Metric
from torch_lifelong.numerics.moments import TINY, Moments
from torch_lifelong.numerics.summary import Summary, cat_padded

# A revision reads about this many numbers of the summaries at most, but at least FEWEST tasks.
MOST_NUMBERS, FEWEST = 2**23, 16
# The strengths of the metric that are tried, and on how many tasks at most.
STRENGTHS, JUDGES = (1.0, 0.5, 0.0), 48
# On a few rows a class, the evidence of a regression undervalues what the metric does for labels.
# So multiclass tasks grant it this many nats for each number of their responses.
ALLOWANCE = 0.025


class Sample(NamedTuple):
    """The rows of many summaries, each rotated so that its own part is independent by row."""

    factor: Tensor  # (n, d)
    response: Tensor  # (n, columns), padded with zeros
    reach: Tensor  # (n,) the variance that an own part of relative size 1 adds to each row
    length: Tensor  # () as in ``Prior``
    heights: Tensor  # (tasks,) how many of the rows each task has
    task: Tensor  # (n,) the task of each row
    columns: Tensor  # (tasks,) how many columns of each response are free to vary
    n_rows: Tensor  # (tasks,) how many rows each task has learned
    dof: Tensor  # (tasks,) of each column

    @classmethod
    def of(
        cls, summaries: Sequence[Summary], scale: Tensor, metric: Metric, per_class: bool
    ) -> "Sample":
        """Rotate the rows of tasks, whose features are multiplied by ``scale`` ``(d,)``."""
        factors, responses, squares = [], [], []
        for summary in summaries:
            factor, response = slope_rows(summary, len(scale))
            if per_class and summary.n_rows > len(summary.rows):
                # One more row carries the residual that a tall task's summary lacks.
                rest = contrast_gram(summary, len(scale)).trace() - response.square().sum()
                factor, response = pad(factor, (0, 0, 0, 1)), pad(response, (0, 0, 0, 1))
                response[-1, 0] = rest.clamp_min(0).sqrt()
            values, vectors = torch.linalg.eigh(metric.gram(factor := factor * scale))
            factors.append(vectors.T @ factor)
            responses.append(vectors.T @ response)
            squares.append(values.clamp_min(0) * summary.n_rows / summary.rows[0, 0].square())
        n_rows, reach = torch.stack([summary.n_rows for summary in summaries]), torch.cat(squares)
        length = (reach.sum() / (n_rows - 1).sum()).clamp_min(1e-6)
        heights = torch.tensor([len(factor) for factor in factors], device=scale.device)
        columns = scale.new_tensor([max(response.shape[1] - 1, 1) for response in responses])
        response = cat_padded(responses)
        # A repeated row leaves a row of zeros, which must not pass for a lack of noise.
        task, sizes = torch.repeat_interleave(heights), response.square().sum(1)
        is_repeat = (reach < 1e-9 * length) & (sizes <= 1e-9 * sizes.mean())
        dof = (n_rows - 1 - task[is_repeat].bincount(minlength=len(n_rows))).clamp_min(1)
        rows = torch.cat(factors), response, reach / length, length
        return cls(*rows, heights, task, columns, n_rows, dof)

    @property
    def total_dof(self) -> Tensor:
        """The degrees of freedom of all responses together."""
        return self.columns @ self.dof

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return each task's ``left' right``, for values by row ``(n, a)`` and ``(n, b)``."""
        outer = left[:, :, None] * right[:, None]
        return torch.segment_reduce(outer, "sum", lengths=self.heights)

    def evidence(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """Return a grid of logarithms of ``Prior.own``, and the log likelihood of each.

        ``squares`` ``(n,)`` are the rows' squared residuals. The noise is set to its best value.
        """
        logs = torch.linspace(-6, 12, 55, dtype=squares.dtype, device=squares.device)
        variances = 1 + logs.exp()[:, None] * self.reach
        misfit = self.total_dof * ((squares / variances).sum(1) + TINY).log()
        return logs, -(misfit + variances.log() @ self.columns[self.task]) / 2


def sampled(names: list[str], frame: Moments) -> list[str]:
    """Return as many tasks as a revision can hold, from all over the stream."""
    d = frame.n_features
    height = min(float(frame.n_rows) / len(names), d + 2)
    count = max(int(MOST_NUMBERS / (height * d)), FEWEST)
    # Steps of the golden ratio spread evenly, and do not fall in with any period of the stream.
    order = sorted(range(len(names)), key=lambda index: index * (math.sqrt(5) - 1) / 2 % 1)
    return [names[index] for index in sorted(order[:count])]


def learned_metric(summaries: Sequence[Summary], scale: Tensor, per_class: bool) -> Metric:
    """Whiten by the scatter within all tasks' classes, as far as that helps on unseen tasks."""
    within = [within_classes(summary, len(scale), per_class) for summary in summaries]

    def metric_of(tasks: slice) -> Metric:
        deviations, dofs = zip(*within[tasks], strict=True)
        return Metric.of(torch.cat(deviations) * scale, float(torch.stack(dofs).sum()))

    metric = metric_of(slice(None))
    if len(summaries) < 2 or not len(metric.cuts):
        return metric
    evidence = scale.new_zeros(len(STRENGTHS))
    for half in (0, 1):
        trial, judges = metric_of(slice(half, None, 2)), summaries[1 - half :: 2][-JUDGES // 2 :]
        for index, strength in enumerate(STRENGTHS):
            sample = Sample.of(judges, scale, trial.weakened(strength), per_class)
            evidence[index] += sample.evidence(sample.response.square().sum(1))[1].max()
            if per_class:
                fewness = (1 - sample.n_rows / len(scale)).clamp_min(0)
                evidence[index] += ALLOWANCE * strength * (sample.columns * fewness) @ sample.dof
    return metric.weakened(STRENGTHS[int(evidence.argmax())])
