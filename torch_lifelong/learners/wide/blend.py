"""How the heads are blended for a known task, a new one, and one that is best left alone."""

from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torch_lifelong.learners.wide.weights import FOR_NEW_TASKS, HEADS, HeldOut, exponential_weights
from torch_lifelong.numerics.batches import group_sums

NEGLIGIBLE = 0.01  # A head with less weight than this is not used.
# The rate of the exponential weights by which one task chooses between the blend and its own fit.
FALLBACK_RATE = 0.5
FEWEST_ALONE, MOST_ALONE = 0.005, 0.5  # Bounds on the prior weight of a task's own fit.
# The numbers of rows that the usual variance of the errors may count for, beside a task's own.
PRIOR_ROWS = (2.0, 8.0, 32.0, 128.0)
TAIL_ROWS = 10  # Beyond this many of the held-out errors, quantiles follow Student's t.


class Blend(NamedTuple):
    """The weights on ``HEADS``, and for numbers the distribution of the errors."""

    present: Tensor  # (heads,) which were fitted
    known: Tensor  # (heads,)
    alone: Tensor  # (heads,)
    new: Tensor  # (heads,)
    alone_share: Tensor  # () the prior weight of a task's own fit
    variance: Tensor  # () the usual one of a task's errors
    prior_rows: Tensor  # ()
    errors: Tensor  # (n,) in order, each over the scale that its task's other errors suggest
    new_errors: Tensor  # (n,) of new tasks, in order
    usual_rows: Tensor  # () of the tasks that those errors are from
    # The shared functions have seen the rows of the tasks with these keys. Their errors on held-out
    # rows are therefore too small, and their squares are multiplied by ``optimism``.
    keys: Tensor
    optimism: Tensor  # ()

    @classmethod
    def of(cls, known: HeldOut, new: HeldOut, present: Tensor) -> "Blend":
        """Weigh the ``present`` heads on rows held out from their tasks, and on unseen tasks."""
        is_number, table = known.y.is_floating_point(), known.scores.new_tensor
        weights = _weigh_heads(known, new, present)
        zero = table(0.0)
        blend = cls(
            present,
            **weights,
            alone_share=zero,
            variance=zero + 1,
            prior_rows=zero + 2,
            errors=table([]),
            new_errors=table([]),
            usual_rows=zero + 1,
            keys=known.task[:0],
            optimism=zero + 1,
        )
        n_tasks = int(new.task.max()) + 1
        gains, share = blend._own_gains(known, n_tasks), zero + 0.05
        for _ in range(10):  # of EM
            share = ((gains + share.logit()).sigmoid().sum() + 0.05) / (n_tasks + 1)
        blend = blend._replace(alone_share=share.clamp(FEWEST_ALONE, MOST_ALONE))
        return blend._with_errors(known, new, n_tasks) if is_number else blend

    def for_tasks(self, rows: HeldOut, n_tasks: int) -> Tensor:
        """Return each task's weights ``(T, heads)``, moved towards its own fit where it wins."""
        shares = (self._own_gains(rows, n_tasks) + self.alone_share.logit()).sigmoid()
        return torch.lerp(self.known, self.alone, shares[:, None])

    def scales(self, rows: HeldOut, weights: Tensor, keys: Tensor) -> Tensor:
        """Return ``(T,)``, the scale of each task's errors under its weights."""
        squares, counts = _sums(_errors(rows, weights).square(), rows.task, len(weights))
        squares = squares * self.optimism.where((keys[:, None] == self.keys).any(1), 1.0)
        # A task with fewer rows than is usual knows its own level less well.
        variance = self.variance * ((1 + 1 / counts) / (1 + 1 / self.usual_rows)).clamp(1, 2)
        return ((self.prior_rows * variance + squares) / (self.prior_rows + counts)).sqrt()

    def with_optimism(self, unseen: HeldOut, seen: HeldOut, keys: Tensor) -> "Blend":
        """Compare the errors on the same rows, of fits without their tasks and with them."""
        n_tasks = int(seen.task.max()) + 1
        honest, flattered = (
            _usual(*_sums(rows.losses(self.known), rows.task, n_tasks)) for rows in (unseen, seen)
        )
        return self._replace(keys=keys, optimism=(honest / flattered).clamp_min(1))

    def quantile(self, share: float, *, is_new: bool) -> Tensor:
        """Return a quantile of the errors, in units of a task's scale."""
        return error_quantile(self.new_errors if is_new else self.errors, share)

    def _own_gains(self, rows: HeldOut, n_tasks: int) -> Tensor:
        """Return how much better than the blend each task's own fit does, times the rate."""
        losses = torch.stack([rows.losses(self.known), rows.losses(self.alone)], 1)
        sums, counts = _sums(losses, rows.task, n_tasks)
        if rows.y.is_floating_point():  # The variance of a task's errors is integrated out.
            sums = counts[:, None] / 2 * (sums + 0.1 * sums.amin(1, True) + 1e-300).log()
        return FALLBACK_RATE * (sums[:, 0] - sums[:, 1])

    def _with_errors(self, known: HeldOut, new: HeldOut, n_tasks: int) -> "Blend":
        """Choose how far a task's own errors set its scale, by how well they predict each other."""
        new_errors = _errors(new, self.new.expand(n_tasks, -1)).sort().values
        errors = _errors(known, self.for_tasks(known, n_tasks))
        squares, counts = _sums(errors.square(), known.task, n_tasks)
        variance = _usual(squares, counts)
        prior_rows = errors.new_tensor(PRIOR_ROWS)[:, None]
        others = (squares[known.task] - errors.square()).clamp_min(0)
        variances = (prior_rows * variance + others) / (prior_rows + counts[known.task] - 1)
        # The log likelihood of Student's t with 5 degrees of freedom, and of a variance of 1.
        logs = -variances.log() / 2 - 3 * (errors.square() / variances / 3).log1p()
        best = logs.sum(1).argmax()
        scaled = (errors * variances[best].rsqrt()).sort().values
        fields = {"prior_rows": prior_rows[best, 0], "errors": scaled, "new_errors": new_errors}
        return self._replace(variance=variance, usual_rows=counts[known.task].mean(), **fields)


def error_quantile(errors: Tensor, share: float) -> Tensor:
    """Return a quantile of held-out errors, with Student's tails where they are too few."""
    n_errors = len(errors)
    edge = min(TAIL_ROWS / max(n_errors, 1), 0.5)
    inside, freedom = min(max(share, edge), 1 - edge), min(max(n_errors, 2), 30)
    tail = float(scipy.special.stdtrit(freedom, share) - scipy.special.stdtrit(freedom, inside))
    spread = errors.square().mean().sqrt() if n_errors else errors.new_ones(())
    return (errors.quantile(inside) if edge < 0.5 else 0) + tail * spread


def _weigh_heads(known: HeldOut, new: HeldOut, present: Tensor) -> dict[str, Tensor]:
    """Return the weights for a known task, for one that is left alone, and for a new one."""
    is_number, table = known.y.is_floating_point(), known.scores.new_tensor

    def among(*names: str) -> Tensor:
        return table([name in names for name in HEADS]) > 0

    prior = table([h.for_numbers if is_number else h.for_classes for h in HEADS.values()])
    prior = prior * present
    new_prior = prior * among(*FOR_NEW_TASKS)
    own_prior = (prior * table([h.is_own for h in HEADS.values()])).where(~among("ridge"), 1.0)
    weights = {"new": _weights(new, new_prior), "alone": _weights(known, own_prior)}
    if not is_number:  # Labels help a known task only as far as they help a new one.
        learned = (weights["new"] / 2).clamp_min(1e-3) * present
        prior = learned.where(among("same label", "shared model"), prior)
    weights["known"] = _weights(known, (prior / 10).where(among("pooled model"), prior))
    if not is_number and present[among("pooled model")].any():
        # Only the pooled model tells apart labels that never meet in one task.
        weights["new"] = _weights(new, new_prior * ~among("shared model"))
    by_label = new.scores[..., among("same label")].squeeze(2)
    if not is_number and ((by_label - by_label[:, :1]).abs() * (new.offsets == 0) < 1e-6).all():
        # No label recurs, so no row could judge that head. It stands in for all the others.
        total = weights["known"] @ (~among("task frequency", "label frequency")).to(prior)
        weights["new"] = total.where(among("same label"), weights["new"])
    return weights


def _weights(rows: HeldOut, prior: Tensor) -> Tensor:
    """Weigh the heads. Among numbers, a task with large errors counts no more than the others."""
    if not rows.y.is_floating_point():
        weights = exponential_weights(rows, prior)
    else:
        weights, n_tasks = prior, int(rows.task.max()) + 1
        for _ in range(2):
            squares, counts = _sums(rows.losses(weights), rows.task, n_tasks)
            usual = _usual(squares, counts)
            variances = (squares / (4 * counts.clamp_min(1))).clamp_min(usual)
            weights = exponential_weights(rows, prior, 1 / variances[rows.task])
    return weights * (weights >= NEGLIGIBLE * weights.max().clamp_max(1))


def _errors(rows: HeldOut, weights: Tensor) -> Tensor:
    """Return the errors of numbers under each task's weights ``(T, heads)``."""
    return rows.y - (rows.scores[:, 0] * weights[rows.task]).sum(1) - rows.offsets[:, 0]


def _sums(values: Tensor, task: Tensor, n_tasks: int) -> tuple[Tensor, Tensor]:
    return group_sums(values, task, n_tasks), task.bincount(minlength=n_tasks).to(values)


def _usual(squares: Tensor, counts: Tensor) -> Tensor:
    """Return the mean squared error, with each task's limited to several times the median."""
    means = squares / counts
    limit = 9 * means.where(means > 0, torch.nan).nanmedian().nan_to_num(0)
    return means.minimum(limit).nanmean().nan_to_num(1.0) + 1e-12
