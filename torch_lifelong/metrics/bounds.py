"""Regret bounds, on the mean over tasks of each task's mean loss.

They follow Alquier, Mai and Pontil (2017); ``docs/ewa_ll.md`` notes where they differ. Throughout,
a row's loss lies between 0 and ``loss_bound``.
"""

import math


def general_bound(
    loss: float,
    *,
    divergence: float,
    rate: float,
    loss_bound: float,
    n_tasks: int,
    within: float = 0,
) -> float:
    """Bound EWA-LL's mean loss through any distribution over representations.

    Args:
        loss: The distribution's expected mean loss, with the best heads in hindsight.
        divergence: Its Kullback-Leibler divergence from the prior.
        rate: The fixed learning rate.
        loss_bound: C.
        n_tasks: T.
        within: The head's own mean regret within a task.
    """
    return loss + within + rate * loss_bound**2 / 8 + divergence / (rate * n_tasks)


def finite_regret(n_members: int, *, loss_bound: float, n_tasks: int, within: float = 0) -> float:
    """Bound the regret to the best member of a bank, at the rate ``(2/C) sqrt(2 log G / T)``.

    >>> round(finite_regret(50, loss_bound=1, n_tasks=200), 3)
    0.099
    """
    return within + loss_bound * math.sqrt(math.log(n_members) / (2 * n_tasks))


def adaptive_regret(n_members: int, *, loss_bound: float, n_tasks: int, within: float = 0) -> float:
    """Bound that regret at AdaHedge's rate (de Rooij et al., 2014), which knows neither C nor T."""
    size = math.log(n_members)
    return within + loss_bound * (math.sqrt(n_tasks * size) + 4 / 3 * size + 2) / n_tasks


def dictionary_regret(
    n_features: int,
    n_components: int,
    *,
    loss_bound: float,
    n_tasks: int,
    radius: float,
    lipschitz: float,
    within: float = 0,
) -> float:
    """Bound the regret to the best dictionary and heads, at the rate ``(2/C) sqrt(kd / T)``.

    Inputs have norm at most 1, heads at most ``radius``, and the loss's slope is at most
    ``lipschitz``.
    """
    search = math.sqrt(n_components * n_features / n_tasks) * (math.log(n_components * n_tasks) + 7)
    return within + loss_bound / 4 * search + radius * lipschitz / math.sqrt(n_tasks)


def gradient_regret(
    n_rows: float, *, step: float, radius: float, lipschitz: float, feature_norm: float
) -> float:
    """Bound projected online gradient's mean regret within a task, for a convex loss."""
    return radius**2 / (2 * step * n_rows) + step * (lipschitz * feature_norm) ** 2 / 2


def weights_regret(
    n_rows: float, *, n_predictors: int, loss_bound: float, exp_concavity: float | None = None
) -> float:
    """Bound the exponential-weights head's mean regret within a task, at its best rate.

    For the weighted mean under an exp-concave loss, that rate is ``exp_concavity``.
    """
    if exp_concavity is not None:
        return math.log(n_predictors) / (exp_concavity * n_rows)
    return loss_bound * math.sqrt(math.log(n_predictors) / (2 * n_rows))


def exp3_regret(n_members: int, *, loss_bound: float, n_tasks: int) -> float:
    """Bound EXP3's expected mean regret, at the rate ``sqrt(log K / (2 K t))`` in round ``t``.

    Exponential weights on the estimated losses pay ``log K / rate`` at the last rate. In each
    round the estimates' squares and their bias each cost at most ``K rate / 2`` in expectation.
    The first part, and the sum of the others, are each at most ``sqrt(2 T K log K)``.
    """
    return 2 * loss_bound * math.sqrt(2 * n_members * math.log(n_members) / n_tasks)
