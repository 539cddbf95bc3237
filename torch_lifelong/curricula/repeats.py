"""Second labels for tasks, without which a learner cannot tell how tasks differ from noise."""

import torch
from torch import Tensor

from torch_lifelong.curricula.posterior import Posterior

ENOUGH_REPEATS = 50  # This many labels beyond each task's first show the noise well enough.


class Repeats:
    """Keeps chosen rows from spreading over more tasks than random rows would, while that matters.

    A posterior takes the variances of tasks and of noise as known, and then a task's first label is
    worth the most. But the learner has to estimate them, from the labels that repeat a task.
    """

    def __init__(self, posterior: Posterior) -> None:
        n_rows, sizes = posterior.model.n_rows, posterior.counts.new_tensor(posterior.sizes)
        self.tasks, self.is_labelled = torch.repeat_interleave(sizes.long()), n_rows > 0
        self.n_labelled = float((posterior.counts * self.is_labelled).sum())
        self.n_repeats = float((posterior.counts * (n_rows - 1).clamp_min(0)).sum())
        self.new_shares = sizes[~self.is_labelled] / sizes.sum()
        self.n_chosen = self.n_opened = 0

    def wanted(self) -> Tensor | None:
        """Mark the rows of tasks that have a label, if the next choice should be one of them."""
        if self.n_repeats >= min(ENOUGH_REPEATS, self.n_labelled):
            return None
        at_random = float((1 - (1 - self.new_shares) ** (self.n_chosen + 1)).sum())
        return self.is_labelled[self.tasks] if self.n_opened >= at_random else None

    def take(self, row: int) -> None:
        """Count a chosen row."""
        self.n_chosen += 1
        if self.is_labelled[task := self.tasks[row]]:
            self.n_repeats += 1
        else:
            self.is_labelled[task] = True
            self.n_labelled += 1
            self.n_opened += 1
