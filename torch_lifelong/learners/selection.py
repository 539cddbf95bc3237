"""What a curriculum, or an evaluation, may ask of a learner about tasks it has not learned."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.logistic import laplace_summary
from torch_lifelong.numerics.ridge import fit_classifier
from torch_lifelong.numerics.summary import Summary, stack, summarise
from torch_lifelong.tasks.task import Label, Task


class Probes(NamedTuple):
    """Candidates' own fits, in one batch. They owe nothing to a learner, so never go stale."""

    summaries: Summary  # padded, with a leading dimension over candidates
    columns: Tensor  # (candidates, columns), 1 where a candidate has the column
    tasks: list[Task]
    rivals: Summary | None = None  # of all the candidates, if these are only a part

    @property
    def classes(self) -> list[tuple[Label, ...]]:
        """Each candidate's labels."""
        return [task.classes for task in self.tasks]

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> "Probes":
        """Fit each task alone. The tasks are as ``Learner.admit`` returns them."""
        summaries = stack([_own_fit(task) for task in tasks])
        sizes = [len(task.classes) if task.kind == "multiclass" else 1 for task in tasks]
        columns = summaries.rows.new_tensor([[i < n for i in range(max(sizes))] for n in sizes])
        return cls(summaries, columns, list(tasks))

    def take(self, places: Sequence[int]) -> "Probes":
        """Return some of the candidates."""
        index = torch.tensor(places, device=self.columns.device)
        summaries = Summary(*(field[index] for field in self.summaries))
        return Probes(summaries, self.columns[index], [self.tasks[place] for place in places])

    def part(self, some: slice) -> "Probes":
        """Return some of the candidates, to be scored as they would be among all of these."""
        summaries = Summary(*(field[some] for field in self.summaries))
        return Probes(summaries, self.columns[some], self.tasks[some], self.summaries)

    def widen(self, frame: Frame) -> Frame:
        """Give the features that have not yet varied the spread that they have in the probes.

        Otherwise a candidate would get no credit for showing something new.
        """
        unseen = frame.inverse_scale() == 0
        if not unseen.any():
            return frame
        d, summaries = frame.width, self.rivals or self.summaries
        own = summaries.origin[:, d:]
        origin = torch.cat([frame.mean[:d].expand(len(own), d), own], 1)
        squares = summaries.about(origin)[..., : d + 1].square().sum((0, 1))
        variance = torch.where(unseen, squares[1:] / squares[0], frame.variance[:d])
        return frame._replace(variance=torch.cat([variance, frame.variance[d:]]))

    def placed(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """Return designs and responses, without the residual that even an own fit leaves."""
        design, response = frame.place(self.summaries)
        p = frame.width + 1
        return design[:, :p], response[:, :p] * self.columns[:, None]


@runtime_checkable
class JudgesCandidates(Protocol):
    """A learner that can score candidate tasks. Scoring changes nothing."""

    @property
    def warm_up(self) -> int:
        """The number of tasks that initialise it, before which its scores mean little."""

    def misfit(self, probes: Probes) -> Tensor:
        """Return ``(candidates,)``: per row, how badly the shared knowledge explains each."""

    def information_gain(self, probes: Probes, targets: Probes | None = None) -> Tensor:
        """Return ``(candidates,)``: nats gained on what is shared, or summed over ``targets``."""


@runtime_checkable
class SolvesMany(Protocol):
    """A learner with a quicker way to solve the same new tasks again and again."""

    def many_solver(
        self, tasks: Sequence[Task], xs: Sequence[Tensor]
    ) -> Callable[[], list[Tensor]] | None:
        """Return a function for ``solve(task).predict(x)`` of each pair, if it has one."""


def _own_fit(task: Task) -> Summary:
    targets = task.targets()
    if task.kind == "regression":
        return summarise(task.x, targets)
    frame = Frame.of(task.x)
    logits = frame.design(task.x) @ fit_classifier(task.x, targets, frame)
    return laplace_summary(task.x, targets, logits)
