"""Partial feedback between tasks: one representation is tried, and one number comes back."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.predictor import Predictor
from torch_lifelong.core.solution import Solution
from torch_lifelong.core.state.records import Records, Slot
from torch_lifelong.core.task import Task, as_numbers
from torch_lifelong.errors import InputError, require, require_count, require_positive
from torch_lifelong.extractors import Concatenated
from torch_lifelong.extractors.extraction import run
from torch_lifelong.heads import Head
from torch_lifelong.learners.baselines import Isolated
from torch_lifelong.learners.ensembles.held_out import held_out_losses
from torch_lifelong.learners.ewa.learner import EWALL
from torch_lifelong.representations import Bank
from torch_lifelong.utils.random import RandomStream, pick

HELD_OUT, BATCH_SIZE = 0.3, 32


class Round(NamedTuple):
    """A task's first visit."""

    member: Tensor
    chance: Tensor  # with which it was drawn
    loss: Tensor  # over the loss bound
    turn: Tensor  # the number of rounds before the draw; -1 if the task gave no loss


class _Totals(NamedTuple):
    estimates: Tensor  # (members,) summed losses, each over its chance
    n_rounds: Tensor


class _Statistics(NamedTuple):
    round: Round
    solution: Solution[Any] | None


class EXP3(Learner[_Statistics]):
    """Draws one member of a bank for each task, and learns which is best from that one's loss.

    Use it when running every member costs too much, or when a task gives back only a score.
    It needs about as many times more tasks than ``EWALL`` as the bank has members. A task
    keeps the member that it drew, so old tasks do not gain from later choices.

    Cost: one member and the algorithm for each task.

    Reference: Auer, Cesa-Bianchi, Freund and Schapire, "The nonstochastic multiarmed bandit
    problem" (2002), with Neu's implicit exploration (2015).

    Args:
        bank: A ``Bank`` or a list of modules, for rows; or ``Concatenated``, for raw inputs.
        algorithm: Solves a task on a member's features. A learner, of which each member gets a
            copy, or a head: either is scored on 30% of the task's rows. Or any function from a
            ``Task`` to its loss, which leaves nothing to predict with. By default ``Isolated``.
        loss_bound: The largest loss that such a function gives.
        seed: Fixes the draws.

    >>> learner = EXP3([nn.Identity(), nn.Tanh()], lambda task: float(task.x.max() < 1))
    >>> for day in range(50):
    ...     _ = learner.learn(Task(str(day), [[2.0]], [0]))
    >>> learner.weights().round().tolist()
    [1.0, 0.0]
    """

    # Sharing only a choice, it cannot beat a task alone unless the bank has better features.
    is_baseline = True

    def __init__(
        self,
        bank: Bank | Concatenated | Sequence[nn.Module],
        algorithm: Learner[Any] | Head | Callable[[Task], Any] | None = None,
        *,
        loss_bound: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_positive("loss_bound", loss_bound)
        require_count("seed", seed, least=0)
        self.bank = Bank(bank) if isinstance(bank, list | tuple) else bank
        known = isinstance(self.bank, Bank | Concatenated)
        require(known, "bank", bank, "a Bank, or Concatenated extractors")
        self.algorithm, self.loss_bound, self.seed = algorithm, loss_bound, seed
        self.takes_raw_inputs = isinstance(self.bank, Concatenated)
        solver = Isolated() if algorithm is None else algorithm
        if isinstance(solver, Head):
            solver = EWALL(Bank([nn.Identity()], intercept=True), solver, standardize=True)
        fresh = not solver.names if isinstance(solver, Learner) else callable(solver)
        valid = fresh and not isinstance(solver, type)
        require(valid, "algorithm", algorithm, "a fresh learner, a head or a function")
        self.solvers: Any = nn.ModuleList()
        if isinstance(solver, Learner):
            require(loss_bound == 1, "loss_bound", loss_bound, "1, unless for a function")
            self.solvers.extend(deepcopy(solver) for _ in self.member_names)
            self.kinds, self.keeps_rows = solver.kinds, solver.keeps_rows
        self.totals = Slot(_Totals)
        self.rounds = Records(Round)

    @property
    def member_names(self) -> list[str]:
        """The names of the extractors, or of the members' classes and places."""
        members: Any = self.bank.members  # type: ignore[union-attr]
        if isinstance(self.bank, Concatenated):
            return list(members)
        return [f"{type(member).__name__} {index}" for index, member in enumerate(members)]

    def weights(self) -> Tensor:
        """Return each member's chance of being drawn next."""
        return (-self._rate() * self._totals().estimates).softmax(0)

    def member_of(self, name: str) -> int:
        """Return the place in the bank of the member that a task drew."""
        self._require(name)
        return int(self.rounds[name].member)

    def fit_task(self, task: Task) -> tuple[Predictor, _Statistics]:
        """Draw a member, unless the task has one, and run it."""
        weights, turn = self.weights(), self._totals().n_rounds
        draws = RandomStream(weights, self.seed, self.n_updates)
        known = self.rounds.get(task.name)
        member = int(known.member if known else pick(weights, draws.uniform(1)))
        seen = task.replace(x=self._features(member, task.x))
        if not self.solvers:
            loss, solution = self._asked(seen), None
        else:
            solver = self.solvers[member]
            solution, loss = solver.solve(seen), turn.new_zeros(())
            if len(task) > 1 and not known:
                loss = held_out_losses([solver], seen, HELD_OUT, draws)[0][0]
            else:
                turn = turn.new_tensor(-1)
        played = known or Round(turn.new_tensor(member), weights[member], loss, turn)
        predict = solution.predict if solution else _no_predictions
        return lambda x: predict(self._features(member, x)), _Statistics(played, solution)

    def absorb(self, task: Task, statistics: _Statistics) -> None:
        """Charge the member its loss, over its chance of being drawn."""
        member, chance, loss, turn = statistics.round
        if statistics.solution:
            self.solvers[int(member)].update(statistics.solution)
        if task.name not in self and turn >= 0:
            estimates, n_rounds = self._totals()
            # Without the added half rate, one unlucky draw can shut a good member out for long.
            charge = loss / (chance + self._rate() / 2)
            charged = estimates.index_add(0, member.long()[None], charge[None])
            self.totals.put(_Totals(charged, n_rounds + 1))
        self.rounds[task.name] = statistics.round

    def consolidate(self) -> None:
        """Let the members' learners do their deferred work."""
        for solver in self.solvers:
            solver.consolidate()

    def predictor(self, name: str | None) -> Predictor:
        """Use the task's own member; with no task, the best that has learned any."""
        if not self.solvers:
            return _no_predictions
        if name is None:
            used, weights = [bool(solver.names) for solver in self.solvers], self.weights().tolist()
            member = max(range(len(weights)), key=lambda i: (used[i], weights[i]))
        else:
            member = self.member_of(name)
        solver = self.solvers[member]
        predict, labels = solver.predictor(name), solver.classes(name)
        if labels == self.classes(name) or not self.likelihood.per_class:
            return lambda x: predict(self._features(member, x))
        indices = [[float(label == known) for known in self.classes(name)] for label in labels]
        to_classes = self.anchor.double().new_tensor(indices)
        return lambda x: predict(self._features(member, x)) @ to_classes

    def shared_size(self, n_features: int, columns: int) -> int:
        """Count each member's learner as if it had the bank's input."""
        return sum(solver.shared_size(n_features, columns) for solver in self.solvers)

    def _totals(self) -> _Totals:
        zeros = self.anchor.double().new_zeros
        return self.totals.peek() or _Totals(zeros(len(self.member_names)), zeros(()))

    def _rate(self) -> Tensor:
        estimates, n_rounds = self._totals()
        return (math.log(len(estimates)) / (2 * len(estimates) * (n_rounds + 1))).sqrt()

    def _features(self, member: int, x: Any) -> Tensor:
        if isinstance(self.bank, Bank):
            return self.bank(x, slice(member, member + 1))[0]
        extractor: Any = self.bank.networks[member]  # type: ignore[union-attr]
        items = list(x.cpu() if isinstance(x, Tensor) else x)
        batches = (items[i : i + BATCH_SIZE] for i in range(0, len(items), BATCH_SIZE))
        parts = [run(extractor, extractor.prepare(batch), self.anchor.device) for batch in batches]
        return torch.cat(parts).double()

    def _asked(self, task: Task) -> Tensor:
        with torch.enable_grad():  # it may train a network
            answer = self.algorithm(task)  # type: ignore[misc, operator]
        loss = as_numbers(answer, "A loss").to(task.x).reshape(-1) / self.loss_bound
        rule = f"one number from 0 to loss_bound, {self.loss_bound:g}"
        valid = len(loss) == 1 and 0 <= float(loss) <= 1 + 1e-6
        require(valid, f"The loss of {task.name!r}", answer, rule)
        return loss[0].clamp_max(1)


def _no_predictions(x: Tensor) -> Tensor:
    raise InputError("The algorithm gave only a loss. To predict, give EXP3 a learner or a head.")
