"""Scoring learners on part of a task, by a loss between 0 and 1."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.task import Task
from torch_lifelong.numerics.moments import TINY
from torch_lifelong.utils.random import RandomStream

# A row's loss reaches 1 at three of the task's standard deviations, or at this many nats.
WORST_SQUARE, WORST_NATS = 9.0, 7.0


def held_out_losses(
    learners: Iterable[Learner[Any]], task: Task, share: float, draws: RandomStream
) -> tuple[Tensor, Tensor]:
    """Solve all but a share of two or more rows, and score the rest.

    Returns:
        Each learner's mean clipped loss, and its log likelihood up to a constant.
    """
    order = draws.uniform(len(task)).argsort()
    size = min(max(round(share * len(task)), 1), len(task) - 1)
    train, test = task[order[size:]], task[order[:size]]
    guesses = torch.stack([learner.solve(train).predict(test.x) for learner in learners])
    if test.likelihood.is_gaussian:
        worst = WORST_SQUARE * task.y.var() + TINY
        squares = ((guesses - test.y).square() / worst).nan_to_num(1e100, 1e100).clamp_max(1e100)
        return squares.clamp_max(1).mean(1), -len(test) / 2 * (squares.mean(1) + 1e-30).log()
    if test.kind == "binary":
        guesses = torch.stack([1 - guesses, guesses], -1)
    chances = guesses.gather(2, test.y.expand(len(guesses), -1)[..., None])[..., 0]
    surprise = (-chances.log()).nan_to_num(WORST_NATS).clamp(0, WORST_NATS)
    return surprise.mean(1) / WORST_NATS, -surprise.sum(1)
