"""The learner that joins a representation to a head."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import LIKELIHOODS, Kind
from torch_lifelong.core.predictor import Predictor, evaluate
from torch_lifelong.core.solution import Solution
from torch_lifelong.core.state.records import Records
from torch_lifelong.core.task import KINDS, Task
from torch_lifelong.errors import (
    InputError,
    require,
    require_choice,
    require_count,
    require_positive,
)
from torch_lifelong.heads import Head, OnlineRidge
from torch_lifelong.learners.ewa.dual import Dual, DualRidge
from torch_lifelong.learners.ewa.ensemble import Ensemble
from torch_lifelong.learners.ewa.finite import Exact, Finite
from torch_lifelong.learners.ewa.sampled import Sampled, Sampling
from torch_lifelong.learners.ewa.targets import Scale, TargetScales
from torch_lifelong.representations import Backbones, Bank, Dictionary
from torch_lifelong.utils.random import RandomStream, pick

SETTINGS = ("online_within_online", "batch_within_online")
# A score this many times the largest target means that the head has diverged.
DIVERGED = 1e4
# With no task given, this many recent tasks' predictions are averaged.
RECENT = 20


class Round(NamedTuple):
    """What a certificate needs of one update."""

    task: Tensor  # its place in the learner's names
    turn: Tensor  # the number of updates when it was solved
    n_rows: Tensor
    incurred: Tensor  # the mean loss of the predictions that were made
    expected: Tensor  # the candidates' mean losses, averaged by their weights
    extremes: Tensor  # (4,) the lowest and highest loss of a row, and the largest |x| and |y|
    drawn: Tensor  # a candidate drawn from the posterior before the task


class _Statistics(NamedTuple):
    online_predictions: Tensor
    memory: Any
    scale: Scale
    round: Round


@dataclass(frozen=True, eq=False)
class OnlineSolution(Solution[_Statistics]):
    """A solution that also has a prediction for each of its own rows."""

    @property
    def online_predictions(self) -> Tensor:
        """``(n,)``, each made before its label was seen."""
        return self.statistics.online_predictions


class EWALL(Learner[_Statistics]):
    """Weigh each representation by ``exp(-rate * its mean online loss, summed over tasks)``.

    Use it when each row must be predicted before its label, to choose among given feature maps,
    or for its regret certificate. Features should be of size about 1, as ``Model`` makes them.

    Cost: a bank keeps a head per member and task, in constant time. A dictionary keeps each
    task's rows, or only a summary under the Gaussian loss, and replays them all when it moves.
    Backbones keep each task's rows, and take time cubic in their number for each member.

    Reference: Alquier, Mai and Pontil, "Regret Bounds for Lifelong Learning" (2017).

    Args:
        representation: A ``Dictionary``, a ``Bank`` or ``Backbones``.
        head: The algorithm within a task.
        rate: ``"adaptive"``, a number, or ``"theory"``, which needs ``horizon`` and a loss bound.
        prediction: ``"integrated"`` averages the candidates; ``"sampled"`` draws one per task.
        setting: ``"online_within_online"``, or ``"batch_within_online"`` for EWA-TL.
        sampler: For a dictionary: ``"particles"``, or the paper's ``"chain"``.
        n_particles: By default 64 particles, or one chain.
        steps: Metropolis-Hastings steps in each move; the paper's N.
        width: The size of a step. Particles adapt it.
        standardize: Scale each regression target by the ones revealed before it.
        horizon: The number of tasks to come.
        loss_bound: The largest loss of a row; by default, what the head's ``clip`` allows.
        seed: Fixes all draws.

    >>> from torch_lifelong.heads import OnlineGradient
    >>> learner = EWALL(Bank([torch.nn.Identity()]), OnlineGradient(step=0.25))
    >>> learner.learn(Task("leeds", [[1], [1], [1]], [4, 4, 4])).online_predictions.tolist()
    [0.0, 2.0, 3.0]
    """

    settings = SETTINGS
    solution_type = OnlineSolution

    def __init__(
        self,
        representation: Dictionary | Bank | Backbones | None = None,
        head: Head | None = None,
        *,
        rate: float | str = "adaptive",
        prediction: str = "integrated",
        setting: str | None = None,
        sampler: str = "particles",
        n_particles: int | None = None,
        steps: int = 5,
        width: float = 0.1,
        standardize: bool = False,
        horizon: int | None = None,
        loss_bound: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.representation = Dictionary() if representation is None else representation
        self.head = head or OnlineRidge()
        self.rate, self.prediction, self.setting = rate, prediction, setting
        self.sampler, self.n_particles, self.steps, self.width = sampler, n_particles, steps, width
        self.standardize, self.horizon, self.loss_bound = standardize, horizon, loss_bound
        self.seed = seed
        self.check_setting(setting)
        self._check_settings()
        self.kinds = self.head.kinds

        batch, chain = setting == SETTINGS[1], sampler == "chain"
        self.committee: Ensemble
        if isinstance(self.representation, Backbones):
            self.committee, self.kinds, self.keeps_rows = Dual(self.representation), KINDS, True
        elif isinstance(self.representation, Bank):
            self.committee = Finite(self.representation, batch)
        else:
            sampling = Sampling(chain, n_particles or (1 if chain else 64), steps, width, seed)
            self.committee = Sampled(self.representation, sampling, batch)
            self.keeps_rows = any(self.head.for_kind(kind).needs_rows for kind in self.kinds)
        self.scales = TargetScales(standardize)
        self.rounds = Records(Round)

    def check_kind(self, kind: Kind) -> None:
        """Refuse a kind of task that the head cannot take."""
        if kind == "multiclass" and kind not in self.kinds:
            raise InputError("EWALL serves 'multiclass' tasks only with representation=backbones.")
        super().check_kind(kind)

    def solve(self, task: Task) -> OnlineSolution:
        """Run the task under every candidate. This changes nothing."""
        return cast(OnlineSolution, super().solve(task))

    def learn(self, task: Task) -> OnlineSolution:
        """Solve a task and learn from it."""
        return cast(OnlineSolution, super().learn(task))

    def fit_task(self, task: Task) -> tuple[Predictor, _Statistics]:
        """Predict each row before its label, with the weights that earlier tasks left."""
        head = self.head_for(task.kind)
        y, before, after = self.scales.scaled(task)
        trial = self.committee.attempt(head, task.name, task.x, y)
        if not (trial.reach <= DIVERGED * (1 + y.abs().max()) and trial.losses.isfinite().all()):
            raise InputError(f"{type(head).__name__} diverged on task {task.name!r}. {head.remedy}")
        if before is not after:  # the scale moved from row to row, so learn them again in the last
            settled = self.committee.attempt(head, task.name, task.x, after.apply(task.y))
            trial = self.committee.settle(trial, settled)

        means = trial.losses.mean(1)
        weights = self.committee.posterior(means).log_weights.exp()
        used = self._used(weights)
        scores = used @ trial.scores
        if self.prediction == "sampled" or not head.needs_rows:
            incurred = used @ means
        else:
            incurred = head.criterion(scores, y).mean()
        sizes = [*trial.losses.aminmax(), task.x.norm(dim=1).max(), y.abs().max()]
        drawn = self.committee.identify(self._draw(weights), task.x)
        place = self.names.index(task.name) if task.name in self else -1
        index, turn, n_rows = y.new_tensor([place, self.n_updates, len(y)])
        record = Round(index, turn, n_rows, incurred, weights @ means, torch.stack(sizes), drawn)
        answer = self._answer(head, len(task.classes))
        statistics = _Statistics(before.undo(answer(scores)), trial.memory, after, record)
        return lambda x: after.undo(answer(used @ trial.score(x))), statistics

    def absorb(self, task: Task, statistics: _Statistics) -> None:
        """Reweight the candidates, and move them if they are sampled."""
        head = self.head_for(task.kind)
        rate = self.fixed_rate(head, task.x.shape[1])
        self.committee.absorb(head, task.name, statistics.memory, rate, self.n_updates)
        self.scales.keep(task, statistics.scale)
        place = statistics.round.task.where(statistics.round.task >= 0, len(self.names))
        self.rounds[str(self.n_updates)] = statistics.round._replace(task=place)

    def shared_size(self, n_features: int, columns: int) -> int:
        """Count a few copies of every candidate's features, or a ridge head on all of them."""
        head = n_features**2 if isinstance(self.committee, Finite) else 0
        return 8 * (self.n_particles or 64) * n_features + head

    def predictor(self, name: str | None) -> Predictor:
        """Return the task's heads under today's posterior; with no task, the recent tasks' mean."""
        if name is None and self.likelihood.per_class:
            return self._over_all_classes()
        if name is None:
            recent = [self.predictor(known) for known in self.names[-RECENT:]]
            return lambda x: torch.stack([predict(x) for predict in recent]).mean(0)
        head, scale = self.head_for(self.kind), self.scales.tasks[name]
        used, score = self._used(self.weights()), self.committee.scorer(head, name)
        answer = self._answer(head, len(self.classes(name)))
        return lambda x: scale.undo(answer(used @ score(x)))

    def head_for(self, kind: Kind | None) -> Head:
        """Return the head with the loss that it has on this kind of task."""
        if not isinstance(self.representation, Backbones):
            return self.head.for_kind(kind)
        likelihood = LIKELIHOODS[kind or "regression"]
        return DualRidge(cast(OnlineRidge, self.head), likelihood, self.representation.combine)

    def weights(self) -> Tensor:
        """Return the posterior weight of each member or particle."""
        self._require(None)
        return self.committee.weights.value.log_weights.exp()

    def to_batch(
        self, task: Task, *, average: bool = True, seed: int = 0
    ) -> Callable[[Any], Tensor]:
        """Solve a new task by online-to-batch conversion, and return its predictor.

        The representation is one of those drawn for past tasks, taken uniformly. The head's
        iterates are averaged, which suits a convex loss, or else one is taken uniformly.
        """
        self._require(None)
        task, head = self.validate_task(task), self.head_for(self.kind)
        y, before, scale = self.scales.scaled(task, afresh=True)
        y = y if before is scale else scale.apply(task.y)
        turn, stop = RandomStream(y, seed).uniform(2).tolist()
        identity = self.rounds[str(int(turn * self.n_updates))].drawn

        def predict(x: Tensor) -> Tensor:
            z, queries = (self.committee.features(identity, rows) for rows in (task.x, x))
            n = int(stop * len(y))
            if average:
                scores = head.averaged(z, y, queries)
            else:
                scores = head.score(head.run(z[:n], y[:n]).state if n else head.start(z), queries)
            return scale.undo(head.criterion.link(head.clipped(scores)))

        return lambda x: evaluate(predict, x, self.n_features, self.anchor.device)

    def components(self) -> dict[str, Tensor]:
        """Return the atoms of the best dictionary."""
        if not isinstance(self.committee, Sampled):
            return {}
        best = self.committee.cloud.value.atoms[self.committee.weights.value.totals.argmin()]
        return {f"atom {number}": atom for number, atom in enumerate(best.T, 1)}

    def largest_loss(self, head: Head) -> float:
        """Return the bound on a row's loss that was stated or follows from clipping."""
        return self.loss_bound or head.loss_bound()

    def fixed_rate(self, head: Head, n_features: int) -> float | None:
        """Return the learning rate, or ``None`` if it adapts."""
        if self.rate != "theory":
            return None if self.rate == "adaptive" else float(self.rate)
        factor = 2 if isinstance(self.committee, Exact) else 1
        size = factor * self.committee.complexity(n_features)
        return 2 / self.largest_loss(head) * math.sqrt(size / cast(int, self.horizon))

    def _answer(self, head: Head, n_classes: int) -> Predictor:
        if isinstance(head, DualRidge):
            return lambda scores: head.answer(scores, n_classes)
        return head.criterion.link

    def _over_all_classes(self) -> Predictor:
        place = {label: index for index, label in enumerate(self.classes(None))}
        recent = [
            ([place[label] for label in self.classes(name)], self.predictor(name))
            for name in self.names[-RECENT:]
        ]

        def predict(x: Tensor) -> Tensor:
            total = x.new_zeros(x.shape[0], len(place))
            for columns, predictor in recent:
                total[:, columns] += predictor(x)
            return total / len(recent)

        return predict

    def _draw(self, weights: Tensor) -> int:
        return int(pick(weights, RandomStream(weights, self.seed, self.n_updates, 2).uniform(1)))

    def _used(self, weights: Tensor) -> Tensor:
        if self.prediction == "integrated":
            return weights
        indices = torch.arange(len(weights), device=weights.device)
        return (indices == self._draw(weights)).to(weights)

    def _check_settings(self) -> None:
        family = isinstance(self.representation, Dictionary | Bank | Backbones)
        require(family, "representation", self.representation, "a Dictionary, Bank or Backbones")
        plain = type(self.head) is OnlineRidge and self.head.loss in (None, "squared")
        batch = self.setting == SETTINGS[1]
        if isinstance(self.representation, Backbones) and (batch or not plain):
            raise InputError("Backbones take the ridge head, the squared loss and online rows.")
        require(isinstance(self.head, Head), "head", self.head, "a Head")
        require_choice("prediction", self.prediction, ("integrated", "sampled"))
        require_choice("sampler", self.sampler, ("particles", "chain"))
        if self.rate not in ("adaptive", "theory"):
            require_positive("rate, if not 'adaptive' or 'theory',", self.rate)
        require_count("steps", self.steps)
        require_count("seed", self.seed, least=0)
        require_positive("width", self.width)
        least = 1 if self.sampler == "chain" else 3
        require_count("n_particles", self.n_particles, least, optional=True)
        require_positive("loss_bound", self.loss_bound, optional=True)
        if self.rate == "theory":
            require_count("horizon, for the theory's rate,", self.horizon)
            if math.isinf(self.largest_loss(self.head)):
                raise InputError(
                    "The theory's rate needs a bounded loss: set head.clip or loss_bound."
                )
        alone = self.sampler == "chain" and (self.n_particles or 1) == 1
        if alone and self.rate == "adaptive" and isinstance(self.representation, Dictionary):
            raise InputError("One chain cannot adapt its rate: set rate, as in learner.rate=100.")
        if batch and not isinstance(self.head, OnlineRidge):
            raise InputError(f"{SETTINGS[1]} needs the ridge head, not {type(self.head).__name__}.")
