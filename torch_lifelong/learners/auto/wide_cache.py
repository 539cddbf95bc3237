"""A fit of the wide bank that waits until it is needed, and the tasks that are solved under it."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.schema import Schema
from torch_lifelong.learners.auto.rows import TaskRows
from torch_lifelong.learners.wide.members import Fitted, Members, SolvedTask
from torch_lifelong.learners.wide.sample import WideTask

CACHED_BYTES = 2**27  # of solved tasks and their rows


class Draw(NamedTuple):
    """The tasks of a fit that is due, and how many rows and classes each had at that time."""

    positions: Tensor
    n_rows: Tensor
    n_classes: Tensor


@dataclass(eq=False)
class DueFit:
    """A fit that is made only when something needs it."""

    members: Members
    tasks: list[WideTask]
    likelihood: Likelihood
    schema: Schema

    @cached_property
    def fitted(self) -> Fitted:
        """The fit, which is made on first use."""
        return self.members.fit(self.tasks, self.likelihood, self.schema)


@dataclass
class FitCache:
    """What follows from one draw or one stored fit, and so is not saved."""

    source: object = None
    fit: DueFit | Fitted | None = None
    solved: OrderedDict[str | None, tuple[object, SolvedTask, int]] = field(
        default_factory=OrderedDict
    )
    n_bytes: int = 0
    next_position: int = 0

    def fitted(self) -> Fitted:
        """Return the fit, and make it if it is still due."""
        assert self.fit is not None
        return self.fit.fitted if isinstance(self.fit, DueFit) else self.fit

    def get(self, name: str | None, source: object) -> SolvedTask | None:
        """Return a task if it was solved from this very record of rows, or these labels."""
        entry = self.solved.get(name)
        return entry[1] if entry and entry[0] is source else None

    def put(self, name: str | None, source: object, task: SolvedTask) -> None:
        """Keep a task, and drop those that were asked for longest ago."""
        if replaced := self.solved.pop(name, None):
            self.n_bytes -= replaced[2]
        size = task.weights.nbytes + (source.x.nbytes if isinstance(source, TaskRows) else 0)
        self.solved[name], self.n_bytes = (source, task, size), self.n_bytes + size
        while self.n_bytes > CACHED_BYTES and len(self.solved) > 1:
            self.n_bytes -= self.solved.popitem(last=False)[1][2]
