"""Exponential weights over a finite bank of predictors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.task import as_numbers
from torch_lifelong.errors import InputError, require_count, require_positive
from torch_lifelong.heads.base import Head, is_built_in
from torch_lifelong.heads.losses import LossChoice
from torch_lifelong.utils.random import RandomStream, pick

LARGEST_GRID = 4096


class ExponentialWeights(Head):
    """Weigh each predictor by ``exp(-rate * its loss so far)``, and predict their mean or a draw.

    It needs no gradient. Each row costs as much as all the predictors together.

    Args:
        predictors: Linear weights ``(predictors, k)``, or a function from features ``(..., k)``
            to scores ``(..., predictors)``. By default, a grid of linear weights.
        rate: The learning rate.
        levels: The grid's number of values per feature.
        radius: The grid's largest value.
        sample: Predict with one predictor drawn by weight, and not with the weighted mean.
        seed: Fixes the draws.
        loss: See ``Head``.
        clip: See ``Head``.

    >>> head = ExponentialWeights([[0.0], [2.0]], rate=100)
    >>> head.run([[1.0], [1.0]], [2, 2]).predictions.tolist()
    [1.0, 2.0]
    """

    def __init__(
        self,
        predictors: Any | Callable[[Tensor], Tensor] = None,
        rate: float = 1.0,
        *,
        levels: int = 5,
        radius: float = 1.0,
        sample: bool = False,
        seed: int = 0,
        loss: LossChoice = None,
        clip: float | None = None,
    ) -> None:
        super().__init__(loss, clip)
        require_positive("rate", rate)
        require_count("levels", levels, least=2)
        require_positive("radius", radius)
        require_count("seed", seed, least=0)
        given = predictors is None or callable(predictors)
        self.predictors = predictors if given else as_numbers(predictors, "predictors")
        self.rate, self.levels, self.radius = rate, levels, radius
        self.sample, self.seed = sample, seed

    def start(self, z: Tensor) -> Tensor:
        """Return each predictor's summed loss, followed by the number of rows: all zero."""
        return z.new_zeros(*z.shape[:-2], self._advice(z[..., :1, :]).shape[-1] + 1)

    def score(self, state: Tensor, z: Tensor) -> Tensor:
        """Combine the predictors."""
        return self._combine(state[..., None, :].expand(*z.shape[:-1], -1), self._advice(z))

    def learn(self, state: Tensor, z: Tensor, y: Tensor) -> Tensor:
        """Add each predictor's loss."""
        return state + self._steps(self._advice(z), y)

    def scan(self, z: Tensor, y: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Do all rows at once, as the state is only a running sum."""
        if not is_built_in(type(self)):
            return super().scan(z, y, state)
        advice = self._advice(z)
        states = torch.cat([state[..., None, :], self._steps(advice, y)], -2).cumsum(-2)
        scores = self._combine(states[..., :-1, :], advice)
        return scores, self.criterion(self.clipped(scores), y), states[..., -1, :]

    def _advice(self, z: Tensor) -> Tensor:
        if callable(self.predictors):
            return self.predictors(z)
        k, weights = z.shape[-1], self.predictors
        if weights is None:
            if self.levels**k > LARGEST_GRID:
                raise InputError(
                    f"A grid of {self.levels} levels on {k} features has over {LARGEST_GRID} "
                    "points. Lower head.levels, or give head.predictors."
                )
            values = torch.linspace(
                -self.radius, self.radius, self.levels, device="cpu", dtype=z.dtype
            )
            weights = torch.cartesian_prod(*[values] * k).view(-1, k)
        if weights.shape[1:] != (k,):
            raise InputError(
                f"head.predictors must have shape (m, {k}), not {tuple(weights.shape)}."
            )
        return z @ weights.to(z).T

    def _steps(self, advice: Tensor, y: Tensor) -> Tensor:
        losses = self.criterion(advice, y[..., None].expand_as(advice))
        return torch.nn.functional.pad(losses, (0, 1), value=1.0)

    def _combine(self, states: Tensor, advice: Tensor) -> Tensor:
        weights = (-self.rate * states[..., :-1]).softmax(-1)
        if not self.sample:
            return (weights * advice).sum(-1)
        seen = states[..., -1:].long()
        uniform = RandomStream(advice, self.seed).uniform(int(seen.max()) + 1)[seen]
        return advice.gather(-1, pick(weights, uniform))[..., 0]
