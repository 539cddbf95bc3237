"""A labelled task played as a contextual bandit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.schema import Schema
from torch_lifelong.core.task import Label, Task
from torch_lifelong.errors import InputError, require, require_count


@dataclass(frozen=True, eq=False)
class Bandit:
    """Rounds, each with a reward for every action. A player sees only its own action's reward.

    Attributes:
        contexts: ``(rounds, d)`` if the actions are labels, or else ``(rounds, actions, d)``.
        rewards: ``(rounds, actions)``.
    """

    name: str
    kind: Kind
    classes: tuple[Label, ...]
    contexts: Tensor
    rewards: Tensor
    schema: Schema = Task.schema

    @classmethod
    def of(cls, task: Task, n_actions: int = 5) -> "Bandit":
        """Pay 1 for the right label; or offer ``n_actions`` rows at a time, and pay the target."""
        require_count("actions", n_actions, least=2)
        if task.is_raw:
            raise InputError("A bandit needs features: give its images or texts an extractor.")
        x, rewards = task.x, task.targets()
        if not task.likelihood.per_class:
            n_actions = min(n_actions, len(task))
            x, rewards = (rows.unfold(0, n_actions, n_actions).mT for rows in (x, rewards))
            rewards = rewards[..., 0]
        return cls(task.name, task.kind, task.classes, x, rewards, task.schema)

    def __len__(self) -> int:
        return len(self.rewards)

    def regrets(self, actions: Sequence[int]) -> Tensor:
        """Return what each round's action earned less than that round's best."""
        taken = self.rewards.new_tensor(actions, dtype=torch.long)[:, None]
        return self.rewards.amax(1) - self.rewards.gather(1, taken)[:, 0]


def mixed(tasks: Sequence[Task], share: float, n_actions: int, seed: int) -> list[Task | Bandit]:
    """Turn an evenly spread share of the tasks into bandits, whose rows come in random order."""
    require(isinstance(share, int | float) and 0 <= share <= 1, "bandit", share, "from 0 to 1")
    random = np.random.default_rng([seed, 11])
    return [
        Bandit.of(task[random.permutation(len(task))], n_actions)
        if int(turn * share + 1e-9) > int((turn - 1) * share + 1e-9)
        else task
        for turn, task in enumerate(tasks, 1)
    ]
