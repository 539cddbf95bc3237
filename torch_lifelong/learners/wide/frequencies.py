"""The member that knows how often each class occurs, within a task and over all tasks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_lifelong.core.state.records import Slot
from torch_lifelong.learners.wide.sample import Sample
from torch_lifelong.learners.wide.support import Heads, Support
from torch_lifelong.numerics.batches import group_sums

PSEUDO_ROWS = 1.0  # for each class, by which the labels' frequencies are smoothed
# The pseudo-rows for each class that are tried for smoothing a task's frequencies toward those.
STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class LabelCounts(NamedTuple):
    """How often labels occur, and how much that differs between tasks."""

    rows: Tensor  # (labels,)
    chances: Tensor  # (labels,) all the rows of the tasks that have the label as a class
    strength: Tensor  # () one of STRENGTHS

    def rates(self, labels: Tensor) -> Tensor:
        """Return how often each of the tasks' classes ``(B, classes)`` is expected to occur."""
        is_known, at = labels < len(self.rows), labels.clamp_max(len(self.rows) - 1)
        chances = self.chances[at] * is_known + PSEUDO_ROWS * labels.shape[1]
        rates = (self.rows[at] * is_known + PSEUDO_ROWS) / chances
        return rates / rates.sum(1, True)


class Frequencies(nn.Module):
    """Scores each class by the logarithm of its frequency, whatever the row."""

    def __init__(self) -> None:
        super().__init__()
        self.state = Slot(LabelCounts)

    def fit(self, sample: Sample) -> list[LabelCounts]:
        """Count the labels without each fold of tasks, and then in all."""
        (labels, task), classes, fitted = sample.declared, sample.classes, sample.fitted.double()
        n_labels = int(labels.max()) + 1
        rows = group_sums(fitted[classes.task] * classes.counts[:, None], classes.labels, n_labels)
        chances = group_sums((fitted * sample.sizes[:, None])[task], labels, n_labels)
        # Choose the strength by how well a task's other rows predict each row's class.
        rates = (rows[:, -1] + PSEUDO_ROWS) / (chances[:, -1] + 2 * PSEUDO_ROWS)
        totals = group_sums(rates[labels], task, len(sample.tasks))[classes.task]
        strengths = rates.new_tensor(STRENGTHS)
        pseudo = strengths[:, None] * task.bincount()[classes.task]
        others = classes.counts - 1 + pseudo * rates[classes.labels] / totals
        logs = (others / (sample.sizes[classes.task] - 1 + pseudo)).log() @ classes.counts.double()
        strength = strengths[(logs - strengths.log().abs()).argmax()]  # A tie goes to 1.
        return [LabelCounts(*pair, strength) for pair in zip(rows.T, chances.T, strict=True)]

    def forward(self, counts: LabelCounts, support: Support) -> Heads:
        """Return the intercepts."""
        rates = counts.rates(support.labels)[:, None].expand_as(support.counts)
        within = support.counts + counts.strength * rates.shape[2] * rates
        within = within / within.sum(2, True)
        heads = {"task frequency": within, "label frequency": rates}
        return {
            head: support.as_columns(torch.log(shares)[:, :, None])
            for head, shares in heads.items()
        }
