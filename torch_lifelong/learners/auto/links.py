"""Link functions: how a member's scores become the mean and variance of the target."""

import math

import torch
from torch import Tensor

MAX_LOG_VARIANCE = 2.0  # The cap on a log score's variance in a mean, as a wider tail is a guess.


class Link:
    """The identity link, and the base class of the others.

    Attributes:
        is_linear: Whether the working response is independent of the scores.
        has_noise: Whether the noise variance is estimated.
        is_identity: Whether the scores are the targets' means.
        is_robust: Whether far targets lose weight, and each task has its own noise. That resists
            errors, but also gives too low a mean for a target with a long upper tail.
    """

    is_linear = has_noise = is_identity = is_robust = True

    def admits(self, y: Tensor) -> Tensor:
        """Mark the targets that are possible under this link."""
        return torch.ones_like(y, dtype=torch.bool)

    def noise_information(self, scores: Tensor, y: Tensor) -> Tensor:
        """Return each row's information on the noise variance, relative to a Gaussian row's."""
        return torch.ones_like(y)

    def start(self, y: Tensor) -> Tensor:
        """Return initial scores, which fit the targets almost exactly."""
        return y

    def expand(self, scores: Tensor, variance: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the working response, and the parts ``(..., 2)`` of its variance."""
        return self.start(y), torch.stack([torch.ones_like(y), torch.zeros_like(y)], -1)

    def moments(self, scores: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return a new target's mean and variance. ``noise`` ``(..., 2)`` scales the two parts."""
        return scores, variance + noise[..., 0]


class LogNormal(Link):
    """A positive target, whose logarithm is Gaussian."""

    is_identity = False

    def admits(self, y: Tensor) -> Tensor:
        return y > 0

    def start(self, y: Tensor) -> Tensor:
        return y.where(y > 0, 1.0).log()

    def moments(self, scores: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        total = variance + noise[..., 0]
        mean = (scores + total.clamp_max(MAX_LOG_VARIANCE) / 2).clamp(-60, 60).exp()
        return mean, mean.square() * total


class Log(Link):
    """A count, with the variance ``a mean + b mean^2``: quasi-Poisson and negative binomial."""

    is_linear = is_identity = False

    def noise_information(self, scores: Tensor, y: Tensor) -> Tensor:
        # The squared Pearson residual of a Poisson count has the variance 2 + 1 / mean.
        return (scores + math.log(2)).sigmoid()

    def start(self, y: Tensor) -> Tensor:
        return (y + 0.5).log()

    def expand(self, scores: Tensor, variance: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mean = self._mean(scores, variance)
        return scores + (y / mean - 1), torch.stack([1 / mean, torch.ones_like(y)], -1)

    def moments(self, scores: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean = self._mean(scores, variance)
        return mean, mean * noise[..., 0] + mean.square() * (variance + noise[..., 1])

    def _mean(self, scores: Tensor, variance: Tensor) -> Tensor:
        return (scores + variance.clamp_max(MAX_LOG_VARIANCE) / 2).clamp(-20, 60).exp()


class Logit(Link):
    """A binary target. The variance returned is the logit's, as the mean fixes the target's."""

    is_linear = has_noise = is_identity = False

    def start(self, y: Tensor) -> Tensor:
        return torch.zeros_like(y)

    def expand(self, scores: Tensor, variance: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.moments(scores, variance, variance)[0].clamp(1e-6, 1 - 1e-6)
        slope = mean * (1 - mean) * (1 + math.pi / 8 * variance).rsqrt()
        return scores + (y - mean) / slope, torch.stack([1 / slope, torch.zeros_like(y)], -1)

    def moments(self, scores: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # MacKay's probit approximation averages the sigmoid over the posterior.
        return (scores * (1 + math.pi / 8 * variance).rsqrt()).sigmoid(), variance


class Tweedie(Log):
    """A target from 0 up that is mostly 0 or has a long tail. Its mean stays unbiased."""

    is_robust = False


class LeastSquares(Link):
    """A target of either sign with a long tail. Its mean stays unbiased."""

    is_robust = False


LINKS = (Link(), LogNormal(), Log(), Logit(), Tweedie(), LeastSquares())
IDENTITY, LOG_NORMAL, LOG, LOGIT, TWEEDIE, LEAST_SQUARES = range(len(LINKS))
