"""Thompson sampling within one contextual-bandit task."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torch_lifelong.core.bandit import Bandit
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import LIKELIHOODS, Kind, Likelihood
from torch_lifelong.core.predictor import no_grad_or_autocast
from torch_lifelong.core.solution import Solution, Statistics
from torch_lifelong.core.task import Label, Task, as_labels, as_numbers, check_finite
from torch_lifelong.errors import InputError, listing, require, require_count
from torch_lifelong.learners.hierarchical.posterior import Posterior
from torch_lifelong.utils.random import RandomStream

# The posterior is found afresh when the rounds have grown by this factor, at a cost linear in all.
STALENESS = 1.05
# Until this many rows are known, of any task, there is no scale and actions are random.
FEW_ROWS = 3


class ThompsonSampling(Learner[Statistics]):
    """A learner that plays bandits with a Gaussian posterior on a task's linear weights."""

    refresh: int
    full_width: int

    @abstractmethod
    def belief(
        self, name: str, likelihood: Likelihood, classes: tuple[Label, ...], new: Task | None
    ) -> Posterior:
        """Return a task's posterior with any new rows, under a newcomer's prior."""

    def start(
        self,
        name: str,
        arms: Sequence[Label] | None = None,
        *,
        kind: Kind | None = None,
        seed: int = 0,
    ) -> "Episode":
        """Begin a contextual bandit, which ``update(episode.solution())`` learns like any task.

        Args:
            name: Of the task. A known one goes on from its summary.
            arms: Labels to choose among, of which one is right, as in a multiclass task; by
                default the known ones. Without arms, each action comes as a row of features.
            kind: For a learner's first task: ``"binary"`` if such rows earn 0 or 1.
            seed: Fixes the draws, together with the name and the number of updates.

        >>> from torch_lifelong.learners import Hierarchical
        >>> learner = Hierarchical()
        >>> episode = learner.start("leeds")
        >>> for _ in range(30):
        ...     row = episode.act([[1, 0], [0, 1]])
        ...     episode.observe([2.0, 5.0][row])
        >>> learner.update(episode.solution())
        >>> learner.start("york").act([[1, 0], [0, 1]])
        1
        """
        kind = kind or ("multiclass" if arms is not None else self.kind or "regression")
        if arms is not None and {kind, self.kind} - {"multiclass", None}:
            raise InputError("Arms need a multiclass learner. Give each action a row instead.")
        self.check_kind(kind)
        classes: tuple[Label, ...] = (0, 1) if kind == "binary" else ()
        if self.names and (arms is None or name in self):
            classes = self.classes(name if name in self else None)
        offered = None if arms is None else as_labels(arms, name)
        if kind == "multiclass":
            classes = tuple(dict.fromkeys([*classes, *(offered or ())]))
            require(bool(classes) and offered != [], "arms", arms, "one or more labels")
        return Episode(self, name, kind, classes, offered, seed)

    def play(self, bandit: Bandit, seed: int = 0) -> tuple[Solution[Any], Tensor]:
        """Play all rounds; return the solution to learn from, and each round's regret."""
        if bandit.kind == "multiclass":
            return self.start(bandit.name, bandit.classes, seed=seed).play(bandit)
        self.check_kind(bandit.kind)
        return Episode(self, bandit.name, bandit.kind, bandit.classes, None, seed).play(bandit)

    def afresh(self) -> Self:
        """Return a learner with these settings that has learned nothing."""
        return type(self)(self.refresh, self.full_width).to(self.anchor.device)  # type: ignore[call-arg]

    def is_wide(self, n_features: int, per_class: bool) -> bool:
        """Tell whether such tasks get a covariance of low rank."""
        return n_features * (1 + per_class) > self.full_width


class _Imputed(Task):
    """A multiclass task whose labels are known only as probabilities ``chances``."""

    chances: Tensor

    def targets(self) -> Tensor:
        return self.chances.to(self.x)


class Episode:
    """Draws weights from a task's posterior, and takes the action that they favour.

    A learner's ``start`` makes one, and documents it. It changes nothing in the learner.
    """

    def __init__(
        self,
        learner: ThompsonSampling[Any],
        name: str,
        kind: Kind,
        classes: tuple[Label, ...],
        arms: Sequence[Label] | None,
        seed: int,
    ) -> None:
        require(isinstance(name, str), "A task's name", name, "a string")
        require_count("seed", seed, least=0)
        require(kind != "count", "A bandit's kind", kind, "regression, binary or multiclass")
        self.learner, self.name, self.kind, self.classes = learner, name, kind, classes
        self.likelihood, self._arms = LIKELIHOODS[kind], arms
        key = zlib.crc32(ascii(name).encode())
        self._draws = RandomStream(learner.anchor.double(), seed, learner.n_updates, key)
        self._rows: list[Tensor] = []
        self._actions: list[Label] = []
        self._rewards: list[float] = []
        self._pending: tuple[Tensor, Label] | None = None
        self._posterior: Posterior | None = None
        self._n_fitted = 0
        self._schema = Task.schema
        self._receipts: list[list[bool]] = []

    def act(self, x: Any, among: Sequence[Label] | None = None) -> Label:
        """Choose an action. One that was never given a reward is forgotten.

        Args:
            x: With arms, the context ``(d,)``. Otherwise each action's features ``(actions, d)``.
            among: The arms on offer; by default, those that it started with.

        Returns:
            An arm, or else the index of a row of ``x``.
        """
        rows, has_arms = self._checked(x), self.likelihood.per_class
        among = self._arms if among is None else list(among)
        if among is not None and not (has_arms and among and set(among) <= set(self.classes)):
            raise InputError(f"among must be some of the arms {listing(self.classes)}.")
        with no_grad_or_autocast(rows.device):
            scores = rows.new_zeros(len(self.classes) if has_arms else len(rows))
            if posterior := self._present():
                scores = posterior.drawn_scores(rows, self._draws).flatten()
        if among is not None:
            scores[[arm not in among for arm in self.classes]] = -torch.inf
        action = int((self._draws.uniform(len(scores)) * (scores == scores.max())).argmax())
        row, choice = (rows[0], self.classes[action]) if has_arms else (rows[action], action)
        self._pending = (row.clone(), choice)
        return choice

    def observe(self, reward: Any) -> None:
        """Take the reward of the last action: any number, or 0 or 1 for a classifier."""
        self._catch_up()
        if self._pending is None:
            raise InputError("This reward answers no action. Call act first, once for each reward.")
        value = as_numbers(reward, "A reward").reshape(-1)
        require(len(value) == 1, "A reward", reward, "one number")
        check_finite(value, "The reward")
        if not self.likelihood.is_gaussian and float(value) not in (0, 1):
            raise InputError(
                f"A {self.kind} learner takes rewards of 0 or 1, not {float(value):g}. For others, "
                "use a regression learner, and give each action a row of features."
            )
        (row, action), self._pending = self._pending, None
        self._rows.append(row)
        self._actions.append(action)
        self._rewards.append(float(value))

    def solution(self) -> Solution[Any]:
        """Return what the rewards have taught, for ``learner.update``."""
        self._catch_up()
        if not self._rewards:
            raise InputError(f"Episode {self.name!r} has had no reward yet.")
        solution = self.learner.solve(self._task())
        self._receipts.append(solution._receipt)
        return solution

    def play(self, bandit: Bandit) -> tuple[Solution[Any], Tensor]:
        """Play all of a bandit's rounds; return the solution, and each round's regret."""
        self._schema, actions = bandit.schema, []
        for context, rewards in zip(bandit.contexts, bandit.rewards.tolist(), strict=True):
            action = self.act(context)
            actions.append(bandit.classes.index(action) if self._arms else int(action))
            self.observe(rewards[actions[-1]])
        return self.solution(), bandit.regrets(actions)

    def _checked(self, x: Any) -> Tensor:
        self._catch_up()
        rows, has_arms = as_numbers(x, "x"), self.likelihood.per_class
        given, rows = tuple(rows.shape), rows[None] if has_arms and rows.ndim == 1 else rows
        known = self.learner.n_features if self.learner.names else None
        n_features = len(self._rows[0]) if self._rows else known
        fits = rows.ndim == 2 and (len(rows) == 1 if has_arms else len(rows) > 0)
        if not fits or n_features not in (None, rows.shape[1]):
            wanted = f"({n_features or 'd'},)" if has_arms else f"(actions, {n_features or 'd'})"
            hint = "" if has_arms else " For a context and a set of arms, start with arms=[...]."
            raise InputError(f"x must have shape {wanted}, not {given}.{hint}")
        if self.learner.is_wide(rows.shape[1], has_arms):
            raise InputError(f"For a bandit on {rows.shape[1]} features, raise full_width.")
        check_finite(rows, "x")
        return rows.to(self.learner.anchor.device, torch.float64)

    def _catch_up(self) -> None:
        """Refuse to go on once learned, and follow any arms that the task has gained meanwhile."""
        if any(self._receipts):
            raise InputError(f"Episode {self.name!r} has been learned. Start another to go on.")
        if self.likelihood.per_class and self.name in self.learner:
            classes = tuple(dict.fromkeys(self.learner.classes(self.name) + self.classes))
            if classes != self.classes:
                self.classes, self._posterior = classes, None

    def _present(self) -> Posterior | None:
        learner, n_rounds = self.learner, len(self._rewards)
        if not learner.names and n_rounds < FEW_ROWS:
            return None
        if self._posterior is None or n_rounds > self._n_fitted * STALENESS:
            task = self._task() if n_rounds else None
            self._posterior = learner.belief(self.name, self.likelihood, self.classes, task)
            self._n_fitted = n_rounds
        return self._posterior

    def _task(self) -> Task:
        """Return the rows that were chosen. A miss is shared among the other arms, as in EM."""
        x = torch.stack(self._rows)
        rewards = x.new_tensor(self._rewards)
        if self.likelihood.is_gaussian:
            return Task(self.name, x, rewards).replace(schema=self._schema)
        if self.kind == "binary":
            labels = [self.classes[int(reward)] for reward in self._rewards]
            return Task(self.name, x, labels, self.kind, self.classes).replace(schema=self._schema)
        task = _Imputed(self.name, x, self._actions, self.kind, self.classes)
        task.schema, chosen = self._schema, Task.targets(task)
        even = 1 / len(self.classes)
        believed = self._posterior(x) + 1e-12 if self._posterior else torch.full_like(chosen, even)
        others = (1 - chosen) * believed
        others = others / others.sum(1, keepdim=True).clamp_min(1e-300)
        task.chances = torch.lerp(others, chosen, rewards[:, None])
        # A miss tells as much as it surprises.
        task.certainty = (chosen * believed).sum(1).clamp_min(even).maximum(rewards)
        return task
