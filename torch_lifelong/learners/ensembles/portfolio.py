"""Exponential weights over whole learners."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.predictor import Predictor
from torch_lifelong.core.solution import Solution
from torch_lifelong.core.state.records import Records, Slot, transaction
from torch_lifelong.core.task import KINDS, Task
from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.learners.baselines import Isolated
from torch_lifelong.learners.dictionary.ella import ELLA
from torch_lifelong.learners.ensembles.held_out import held_out_losses
from torch_lifelong.learners.hierarchical.learner import Hierarchical
from torch_lifelong.numerics.hedge import FixedShare
from torch_lifelong.utils.random import RandomStream

# A member with less weight than this is not asked to predict.
NEGLIGIBLE = 1e-6


class Round(NamedTuple):
    """One scored task."""

    weights: Tensor  # (members,) before it
    losses: Tensor  # (members,) between 0 and 1
    bound: Tensor  # () on the summed regret after it


class _Evidence(NamedTuple):
    nats: Tensor  # (members,) the log likelihood of one task's held-out rows


class _Statistics(NamedTuple):
    solutions: list[Solution[Any]]
    losses: Tensor | None  # a task of one row cannot be split
    nats: Tensor


class Portfolio(Learner[_Statistics]):
    """Runs several learners, and follows those that predict held-out rows best.

    Use it when you do not want to choose, or fear that sharing may hurt. Each member solves
    part of a task, is scored on the rest, and then learns all of it. A task's prediction mixes
    the members by today's weights, times how likely each found that task's own held-out rows.

    Cost: that of its members, with each task solved twice. ``Isolated`` keeps every row.

    Args:
        members: Learners that have learned nothing, by name or in a list; ``None`` drops a name.
            An ``Isolated`` is added if there is none. By default, ``Hierarchical`` and three ELLAs.
        held_out: The share of each task's rows on which the members are scored.
        share: After task t, ``share / (t + 1)`` of the weight is spread evenly, so that a member
            can come back when the stream changes.
        seed: Draws the held-out rows.

    >>> learner = Portfolio({"small": ELLA(n_components=1), "large": ELLA(n_components=4)})
    >>> _ = learner.learn(Task("leeds", [[i] for i in range(9)], range(0, 18, 2)))
    >>> list(learner.weights()), learner.predict("leeds", [[10]]).round().tolist()
    (['isolated', 'small', 'large'], [20.0])
    """

    keeps_rows = True

    def __init__(
        self,
        members: Mapping[str, Learner[Any] | None] | Sequence[Learner[Any]] | None = None,
        *,
        held_out: float = 0.3,
        share: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require(_between(held_out) and 0 < held_out < 1, "held_out", held_out, "between 0 and 1")
        require(_between(share), "share", share, "from 0 to 1")
        require_count("seed", seed, least=0)
        self.members = _named(_default_members() if members is None else members)
        self.held_out, self.share, self.seed = held_out, share, seed
        self.learners = nn.ModuleList(self.members.values())
        self.kinds = tuple(k for k in KINDS if all(k in m.kinds for m in self.members.values()))
        self.hedge = Slot(FixedShare)
        self.rounds = Records(Round)
        self.evidence = Records(_Evidence)

    def check_setting(self, setting: str | None) -> None:
        """Accept a setting that some member supports: each member has its own."""
        if not any(setting in member.settings for member in self.members.values()):
            super().check_setting(setting)

    def check_kind(self, kind: Kind) -> None:
        """Refuse a kind of task that a member cannot take, naming the member."""
        for name, member in self.members.items():
            if kind not in member.kinds:
                try:
                    member.check_kind(kind)
                except InputError as error:
                    raise InputError(f"Member {name!r} of the portfolio: {error}") from error
        super().check_kind(kind)

    def fit_task(self, task: Task) -> tuple[Predictor, _Statistics]:
        """Score the members on part of the task, and have each solve all of it."""
        members, losses = self.members.values(), None
        earlier = self.evidence.get(task.name)
        nats = earlier.nats if earlier else task.x.new_zeros(len(members))
        if len(task) > 1:
            draws = RandomStream(task.x, self.seed, self.n_updates)
            losses, held_out_nats = held_out_losses(members, task, self.held_out, draws)
            nats = nats + held_out_nats
        solutions = [member.solve(task) for member in members]
        predictors = [solution.predict for solution in solutions]
        predictor = _mixture(predictors, self._weights(nats).tolist())
        return predictor, _Statistics(solutions, losses, nats)

    def absorb(self, task: Task, statistics: _Statistics) -> None:
        """Let every member learn the task, and reweigh them."""
        with transaction(self):
            for member, solution in zip(self.members.values(), statistics.solutions, strict=True):
                member.update(solution)
            self.evidence[task.name] = _Evidence(statistics.nats)
            if statistics.losses is not None:
                before = self._hedge()
                after = before.after(statistics.losses, self.share / (len(self.rounds) + 2))
                played = Round(before.log_weights.exp(), statistics.losses, after.bound())
                self.rounds[str(len(self.rounds))] = played
                self.hedge.put(after)

    def consolidate(self) -> None:
        """Let the members do their deferred work."""
        for member in self.members.values():
            member.consolidate()

    def shared_size(self, n_features: int, columns: int) -> int:
        """Add up the members' sizes."""
        return sum(member.shared_size(n_features, columns) for member in self.members.values())

    def predictor(self, name: str | None) -> Predictor:
        """Mix the members' predictors."""
        predictors = [member.predictor(name) for member in self.members.values()]
        return _mixture(predictors, self.weights(name).values())

    def weights(self, name: str | None = None) -> dict[str, float]:
        """Return each member's weight today, or its weight in the predictions for one task."""
        if name is not None:
            self._require(name)
        weights = self._weights(0.0 if name is None else self.evidence[name].nats)
        return dict(zip(self.members, weights.tolist(), strict=True))

    def components(self) -> dict[str, Tensor]:
        """Return the components of the member with most weight."""
        return list(self.members.values())[int(self._weights(0.0).argmax())].components()

    def _hedge(self) -> FixedShare:
        return self.hedge.peek() or FixedShare.even(len(self.members), self.anchor.double())

    def _weights(self, nats: Tensor | float) -> Tensor:
        return (self._hedge().log_weights + nats).softmax(0)


def _mixture(predictors: Sequence[Predictor], weights: Iterable[float]) -> Predictor:
    kept = [(w, predict) for w, predict in zip(weights, predictors, strict=True) if w > NEGLIGIBLE]
    total = sum(weight for weight, _ in kept)
    return lambda x: torch.stack([weight / total * predict(x) for weight, predict in kept]).sum(0)


def _default_members() -> dict[str, Learner[Any]]:
    return {
        "hierarchical": Hierarchical(),
        "ella_small": ELLA(2, ridge=0.4),
        "ella": ELLA(),
        "ella_large": ELLA(10, sparsity=4.0, basis_penalty=0.05),
    }


def _named(members: Any) -> dict[str, Learner[Any]]:
    require(isinstance(members, Mapping | list | tuple), "members", members, "learners by name")
    if not isinstance(members, Mapping):
        members = {f"{type(member).__name__} {i}": member for i, member in enumerate(members, 1)}
    named = {str(name): member for name, member in members.items() if member is not None}
    for name, member in named.items():
        fresh = isinstance(member, Learner) and not member.names
        require(fresh, f"Member {name!r}", member, "a learner that has learned nothing")
    if len(set(map(id, named.values()))) < len(named):
        raise InputError("Each member of a portfolio must be a learner of its own.")
    if any(type(member) is Isolated for member in named.values()):
        return named
    if "isolated" in named:
        raise InputError("The member name 'isolated' is kept for the Isolated learner.")
    return {"isolated": Isolated(), **named}


def _between(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1
