"""What can be proved about a run of EWA-LL or EXP3, given the data that it really met."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lifelong.errors import InputError, require
from torch_lifelong.heads import Head, OnlineGradient
from torch_lifelong.learners import EWALL, EXP3
from torch_lifelong.learners.ewa.finite import Exact
from torch_lifelong.learners.ewa.sampled import Sampled
from torch_lifelong.metrics import bounds
from torch_lifelong.numerics.summary import stack_padded

ROUNDING = 1 + 1e-9
_OUT_OF_TURN = "one task at a time: some were solved before an earlier one was learned"


@dataclass(frozen=True)
class Certificate:
    """A run's regret, and the bound on it. Losses are means over tasks of a task's mean loss.

    Attributes:
        online_loss: The learner's; its expectation if predictions are sampled.
        comparator_loss: The loss of the best representation in hindsight.
        comparator: What that is.
        exact: Whether it is truly the best, or only the best one found.
        bound: On the regret, or for EXP3 on its expectation; ``None`` if an assumption fails.
        vacuous: Whether the bound is no less than the largest possible loss.
        of_exact_posterior: Whether the bound is for the posterior that a sampler approximates.
        failures: The assumptions that do not hold.
        regret_curve: The regret after each task.
        bound_curve: The bound after each task, or NaN where there is none.
    """

    online_loss: float
    comparator_loss: float
    comparator: str
    exact: bool
    bound: float | None
    vacuous: bool
    of_exact_posterior: bool
    failures: tuple[str, ...]
    regret_curve: list[float]
    bound_curve: list[float]

    @property
    def regret(self) -> float:
        """The online loss less the comparator's."""
        return self.online_loss - self.comparator_loss

    def figures(self) -> dict[str, Any]:
        """Return all but the curves, as plain values."""
        values = {key: value for key, value in vars(self).items() if not key.endswith("_curve")}
        return values | {"regret": self.regret}


class _Seen(NamedTuple):
    lowest_loss: float
    highest_loss: float
    input_norm: float
    target: float


def certify(learner: EWALL | EXP3) -> Certificate:
    """Check the theorems' assumptions on what a learner has seen, and measure its regret."""
    require(isinstance(learner, EWALL | EXP3), "learner", type(learner).__name__, "EWALL or EXP3")
    if not learner.names:
        raise InputError("Nothing has been learned yet.")
    if isinstance(learner, EXP3):
        return _of_partial_feedback(learner)
    head, rounds = learner.head_for(learner.kind), learner.rounds.values()
    ensemble = learner.committee
    extremes = torch.stack([played.extremes for played in rounds])
    seen = _Seen(float(extremes[:, 0].min()), *extremes[:, 1:].amax(0).tolist())
    limit, n_tasks = learner.largest_loss(head), len(learner.names)
    failures = _common_failures(learner, head, seen)

    averaged = learner.prediction == "integrated"
    online, sizes = extremes.new_zeros(2, n_tasks)
    for played in rounds:
        loss = played.incurred if averaged else played.expected
        online[int(played.task)] += played.n_rows * loss
        sizes[int(played.task)] += played.n_rows
    steps = torch.ones_like(online).cumsum(0)

    curve = [math.nan] * n_tasks
    if isinstance(ensemble, Exact):
        best = ensemble.task_losses().cumsum(1).amin(0)
        comparator = "the best member with the same head"
        if not failures:
            rate = learner.fixed_rate(head, learner.n_features)
            curve = [_bank_bound(ensemble.size, rate, limit, t) for t in range(1, n_tasks + 1)]
    else:
        assert isinstance(ensemble, Sampled)
        failures += _dictionary_failures(learner, ensemble, head, seen)
        atoms, pasts = ensemble.cloud.value.atoms, list(ensemble.pasts.values())
        losses = ensemble.task_losses(head, atoms, pasts)
        leader = int(losses.sum(1).argmin())
        best, comparator = losses[leader].cumsum(0), "the best dictionary found, with the same head"
        if not failures:
            assert isinstance(head, OnlineGradient)
            best = _best_heads(ensemble, head, leader).cumsum(0)
            comparator = "the best dictionary found, with the best heads found in hindsight"
            curve[-1] = _dictionary_bound(learner, ensemble, head, seen, sizes)

    return Certificate(
        online_loss=float((online / sizes).mean()),
        comparator_loss=float(best[-1]) / n_tasks,
        comparator=comparator,
        exact=isinstance(ensemble, Exact),
        bound=None if failures else curve[-1],
        vacuous=not failures and curve[-1] >= limit,
        of_exact_posterior=isinstance(ensemble, Sampled),
        failures=tuple(failures),
        regret_curve=(((online / sizes).cumsum(0) - best) / steps).tolist(),
        bound_curve=curve,
    )


def _of_partial_feedback(learner: EXP3) -> Certificate:
    """The other members' losses were never seen, so the regret can only be estimated."""
    rounds = [torch.stack(played) for played in learner.rounds.values() if played.turn >= 0]
    if not rounds:
        raise InputError("No task has given a loss yet.")
    members, chances, losses, turns = torch.stack(rounds).T
    size, limit = len(learner.member_names), learner.loss_bound
    steps = torch.ones_like(turns).cumsum(0)
    estimates = torch.nn.functional.one_hot(members.long(), size) * (losses / chances)[:, None]
    best = limit * estimates.cumsum(0).amin(1)
    failures = [] if torch.equal(turns + 1, steps) else [_OUT_OF_TURN]
    curve = [bounds.exp3_regret(size, loss_bound=limit, n_tasks=int(t)) for t in steps.tolist()]
    return Certificate(
        online_loss=limit * float(losses.mean()),
        comparator_loss=float(best[-1]) / len(rounds),
        comparator="the best member, as estimated from the tasks that drew it",
        exact=False,
        bound=None if failures else curve[-1],
        vacuous=not failures and curve[-1] >= limit,
        of_exact_posterior=False,
        failures=tuple(failures),
        regret_curve=((limit * losses.cumsum(0) - best) / steps).tolist(),
        bound_curve=[math.nan] * len(curve) if failures else curve,
    )


def _common_failures(learner: EWALL, head: Head, seen: _Seen) -> list[str]:
    failures, limit = [], learner.largest_loss(head)
    if math.isinf(limit):
        failures.append("loss range: the loss is unbounded; set head.clip or learner.loss_bound")
    elif seen.lowest_loss < 0 or seen.highest_loss > limit * ROUNDING:
        failures.append(
            f"loss range: losses ran from {seen.lowest_loss:.3g} to {seen.highest_loss:.3g}, "
            f"outside 0 to {limit:.3g}"
        )
    if learner.n_updates > len(learner.names):
        failures.append("one visit per task: some tasks returned")
    if any(played.turn != turn for turn, played in enumerate(learner.rounds.values())):
        failures.append(_OUT_OF_TURN)
    # Jensen's inequality carries the bound from the expected loss to the averaged prediction.
    worse = (played.incurred > played.expected * ROUNDING for played in learner.rounds.values())
    if learner.prediction == "integrated" and not head.criterion.convex and any(worse):
        failures.append("a convex loss: averaging did harm; use learner.prediction=sampled")
    if learner.committee.batch:
        failures.append("online within each task: the weights follow batch losses")
    return failures


def _bank_bound(size: int, rate: float | None, limit: float, n_tasks: int) -> float:
    if size == 1:
        return limit * (ROUNDING - 1)
    if rate is None:
        return bounds.adaptive_regret(size, loss_bound=limit, n_tasks=n_tasks)
    return bounds.general_bound(
        0, divergence=math.log(size), rate=rate, loss_bound=limit, n_tasks=n_tasks
    )


def _dictionary_failures(learner: EWALL, ensemble: Sampled, head: Head, seen: _Seen) -> list[str]:
    failures = []
    if seen.input_norm > ROUNDING or ensemble.dictionary.intercept:
        extra = ", and an intercept is added" if ensemble.dictionary.intercept else ""
        failures.append(f"input norm at most 1: it reached {seen.input_norm:.3g}{extra}")
    if learner.rate != "theory" or learner.horizon != len(learner.names):
        failures.append(
            f"the rate in use: it must be learner.rate=theory with horizon={len(learner.names)}"
        )
    projected = isinstance(head, OnlineGradient) and head.radius is not None
    if not (projected and head.clip is None and head.criterion.convex):
        failures.append(
            "the head: it must be head=gradient with a radius, no clip and a convex loss"
        )
    return failures


def _dictionary_bound(
    learner: EWALL, ensemble: Sampled, head: OnlineGradient, seen: _Seen, sizes: Tensor
) -> float:
    radius, k = head.radius or math.inf, ensemble.dictionary.n_components
    reach, n_rows = radius * math.sqrt(k), float(1 / (1 / sizes).mean())
    heads = {"radius": radius, "lipschitz": head.criterion.lipschitz(reach, seen.target)}
    within = bounds.gradient_regret(n_rows, step=head.step, feature_norm=math.sqrt(k), **heads)
    # The theorem must cover the loss under every dictionary, not just under those tried.
    limit = max(learner.largest_loss(head), head.criterion.bound(reach, seen.target))
    # A rate tuned to a smaller range costs at most the ratio again.
    limit *= limit / learner.largest_loss(head)
    return bounds.dictionary_regret(
        learner.n_features, k, loss_bound=limit, n_tasks=len(sizes), within=within, **heads
    )


def _best_heads(ensemble: Sampled, head: OnlineGradient, leader: int) -> Tensor:
    """Return each task's lowest mean loss found by projected gradient descent on all its rows."""
    pasts = ensemble.pasts.values()
    rows = stack_padded([past.rows for past in pasts])
    share = stack_padded([torch.ones_like(past.rows[:, 0]) / past.n_rows for past in pasts])
    z, y = rows[..., :-1] @ ensemble.cloud.value.atoms[leader], rows[..., -1]
    size = (share * z.square().sum(-1)).sum(1, keepdim=True).clamp_min(1e-12)
    weights, radius = head.start(z), head.radius or math.inf
    best = torch.full_like(y[:, 0], math.inf)
    for turn in range(300):
        scores = head.score(weights, z)
        best = best.minimum((head.criterion(scores, y) * share).sum(1))
        slope = ((head.criterion.slope(scores, y) * share)[..., None] * z).sum(1)
        weights = weights - slope / (2 * size * (1 + turn / 30))
        weights = weights * (radius / weights.norm(dim=1, keepdim=True).clamp_min(radius))
    return best
