"""Exact weights over a finite bank."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.core.state.records import Records
from torch_lifelong.errors import InputError
from torch_lifelong.heads import Head
from torch_lifelong.heads.base import Lanes
from torch_lifelong.learners.ewa.ensemble import Ensemble, Trial, batch_losses
from torch_lifelong.representations import Bank
from torch_lifelong.utils import distributed


class _Heads(NamedTuple):
    states: Tensor  # each member's head state, end to end
    sizes: Tensor  # (members,) of those states
    means: Tensor  # (members,) mean losses
    n_rows: Tensor  # ()


class Exact(Ensemble):
    """Weighs a finite set. Each record in ``heads`` has the members' ``means`` of the loss."""

    heads: Records[Any]

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of members."""

    def complexity(self, n_features: int) -> float:
        """Return the log of the number of members."""
        return math.log(self.size)

    def settle(self, trial: Trial, settled: Trial) -> Trial:
        """Let the weights follow the losses that were really incurred."""
        memory = settled.memory._replace(means=trial.memory.means)
        return trial._replace(score=settled.score, memory=memory)

    def absorb(self, head: Head, name: str, memory: Any, rate: float | None, turn: int) -> None:
        """Reweight the members."""
        old = self.heads.get(name)
        change = memory.means - old.means if old else memory.means
        weights = self.posterior(change).after(change, rate, self.complexity(0))
        # Taken afresh from the totals, so that no rounding builds up.
        exact = (-weights.rate * (weights.totals - weights.totals.min())).log_softmax(0)
        self.weights.put(weights._replace(log_weights=exact))
        self.heads[name] = memory

    def identify(self, index: int, x: Tensor) -> Tensor:
        """Return the member's number."""
        return x.new_tensor(index)

    def task_losses(self) -> Tensor:
        """Return ``(members, tasks)``, each member's mean loss on each task."""
        return torch.stack([heads.means for heads in self.heads.values()], 1)


class Finite(Exact):
    """Keeps each member's head for each task, and so needs no rows."""

    def __init__(self, bank: Bank, batch: bool) -> None:
        super().__init__(batch)
        # Not a submodule: the learner holds the bank, and its weights should be saved once.
        self._encode: Callable[..., list[Tensor]] = partial(Bank.__call__, bank)
        self._size = len(bank.members)
        self.heads = Records(_Heads)

    @property
    def size(self) -> int:
        """The number of members."""
        return self._size

    def attempt(self, head: Head, name: str, x: Tensor, y: Tensor) -> Trial:
        """Run every member, going on from its head for this task."""
        old = self.heads.get(name)
        run = partial(self._run, head, name, x, y)
        scores, losses, means, reaches, sizes, states = distributed.divided(run, self.size, x)
        n_rows = x.new_tensor(len(y)) + (old.n_rows if old else 0)
        if old:
            means = torch.lerp(old.means, means, len(y) / n_rows)
        memory = _Heads(states, sizes.long(), means, n_rows)
        score = partial(self._scores, head, states.split(memory.sizes.tolist()))
        return Trial(scores, losses, score, reaches.max(), memory)

    def scorer(self, head: Head, name: str) -> Callable[[Tensor], Tensor]:
        """Use the task's stored heads."""
        states, sizes, *_ = self.heads[name]
        return partial(self._scores, head, states.split(sizes.tolist()))

    def features(self, identity: Tensor, x: Tensor) -> Tensor:
        """Apply that member."""
        return self._encode(x, slice(int(identity), int(identity) + 1))[0]

    def _run(self, head: Head, name: str, x: Tensor, y: Tensor, members: slice) -> list[Tensor]:
        """Run a slice of the members, those of each width as one batch."""
        old = self.heads.get(name)
        before = old.states.split(old.sizes.tolist()) if old else None
        features = dict(enumerate(self._encode(x, members), members.start))
        results: dict[int, tuple[Tensor, ...]] = {}
        for width in {z.shape[1] for z in features.values()}:
            group = [index for index, z in features.items() if z.shape[1] == width]
            z = torch.stack([features[index] for index in group])
            if not z.isfinite().all():
                member = group[int(z.isfinite().flatten(1).all(1).int().argmin())]
                raise InputError(
                    f"Bank member {member} gave a non-finite feature on task {name!r}."
                )
            run = head.run(z, y, before and torch.stack([before[index] for index in group]))
            means = run.losses.mean(1)
            if self.batch:
                lanes = Lanes(y[:, None], torch.full_like(y, 1 / len(y))[:, None])
                means = batch_losses(head, z.mT[..., None], lanes)[:, 0]
            fields = (run.scores, run.losses, means, run.unclipped.abs().amax(1), run.state)
            results.update(zip(group, zip(*fields, strict=True), strict=True))
        *stacked, states = zip(*(results[index] for index in features), strict=True)
        sizes = x.new_tensor([len(state) for state in states])
        return [*map(torch.stack, stacked), sizes, torch.cat(states)]

    def _scores(self, head: Head, states: Sequence[Tensor], x: Tensor) -> Tensor:
        pairs = zip(states, self._encode(x), strict=True)
        return head.clipped(torch.stack([head.score(state, z) for state, z in pairs]))
