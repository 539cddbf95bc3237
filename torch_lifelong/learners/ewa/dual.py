"""Exact weights over backbones, whose features far outnumber a task's rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.likelihoods import Likelihood
from torch_lifelong.core.state.records import Records
from torch_lifelong.errors import InputError
from torch_lifelong.heads import Head, OnlineRidge
from torch_lifelong.learners.ewa.ensemble import Trial
from torch_lifelong.learners.ewa.finite import Exact
from torch_lifelong.representations import Backbones
from torch_lifelong.representations.metric import Metric

# Labels are fitted as indicators, which this turns into logits.
SHARPNESS = 10.0
# The inner products of rows of unit length are multiplied by this.
UNIT_SCALE = 2.0


class DualRidge(OnlineRidge):
    """The ridge head as it serves one kind of task over backbones, with the squared loss.

    Args:
        head: Gives the penalty and the clip.
        likelihood: That of the tasks.
        combine: As in ``Backbones``. If set, a member's scores for labels are its probabilities,
            so the loss is the Brier score. The fitted indicators would favour narrow members,
            whose fits are shrunk less, over members that make fewer mistakes.
    """

    def __init__(self, head: OnlineRidge, likelihood: Likelihood, combine: bool) -> None:
        super().__init__(penalty=head.penalty, loss="squared", clip=head.clip)
        self.likelihood = likelihood
        self.scores_probabilities = combine and likelihood.has_classes
        # Fits are shrunk toward this. Zero would favour the first label of a binary task.
        self.prior_mean = 0.5 if self.scores_probabilities else 0.0

    def scores(self, fits: Tensor) -> Tensor:
        """Turn fits ``(members, n, columns)`` into the scores ``(members, n * columns)``."""
        fits = self.clipped(fits)
        return (self._probabilities(fits) if self.scores_probabilities else fits).flatten(1)

    def answer(self, scores: Tensor, n_classes: int) -> Tensor:
        """Turn the members' averaged scores into predictions."""
        if not self.likelihood.has_classes:
            return scores
        rows = scores.view(-1, n_classes if self.likelihood.per_class else 1)
        if not self.scores_probabilities:
            return self._probabilities(rows)
        # The weights sum to one only up to rounding.
        return (rows if self.likelihood.per_class else scores).clamp_max(1)

    def loss_bound(self) -> float:
        """Return the largest loss, which for a probability is one."""
        return 1.0 if self.scores_probabilities else super().loss_bound()

    def _probabilities(self, fits: Tensor) -> Tensor:
        return self.likelihood.mean(SHARPNESS * (fits - 0.5))


class _Rows(NamedTuple):
    x: Tensor  # (n, d)
    targets: Tensor  # (n, columns)
    means: Tensor  # (members,) mean losses


class Dual(Exact):
    """Runs online ridge through each task's Gram matrix, so it keeps rows and no ``k x k`` heads.

    One Cholesky factor gives every row's prediction from the rows before it. Several columns of
    targets come as one vector, row after row. The metrics learn a task's labels only in
    ``absorb``, so no member has seen a label before it predicts that row.
    """

    def __init__(self, backbones: Backbones) -> None:
        super().__init__(batch=False)
        self._backbones = (backbones,)  # not a submodule, as the learner holds it
        self.heads = Records(_Rows)
        self.metrics = Records(Metric, shared=True) if backbones.combine else None

    @property
    def size(self) -> int:
        """The number of members."""
        return max(len(self._backbones[0].members()), 1)

    def attempt(self, head: Head, name: str, x: Tensor, y: Tensor) -> Trial:
        """Predict the new rows, each from the task's earlier ones."""
        assert isinstance(head, DualRidge)
        n, targets, old = len(x), y.view(len(x), -1), self.heads.get(name)
        metrics = [metric.centred_with(part) for metric, part in self._metrics(x)]
        if old:
            earlier = pad(old.targets, (0, targets.shape[1] - old.targets.shape[1]))
            x, targets = torch.cat([old.x, x]), torch.cat([earlier, targets])
        online, score = self._fit(head, metrics, x, targets)
        scores = head.scores(online[:, -n:])
        losses = head.criterion(scores, y)
        means = torch.lerp(old.means, losses.mean(1), n / len(x)) if old else losses.mean(1)
        return Trial(scores, losses, score, online[:, -n:].abs().max(), _Rows(x, targets, means))

    def absorb(self, head: Head, name: str, memory: _Rows, rate: float | None, turn: int) -> None:
        """Reweight the members, and teach the metrics the task's new rows."""
        assert isinstance(head, DualRidge)
        old, groups = self.heads.get(name), memory.targets
        if not head.likelihood.has_classes:
            groups = torch.ones_like(groups)
        elif not head.likelihood.per_class:
            groups = torch.cat([1 - groups, groups], 1)
        n_known = len(old.x) if old else 0
        metrics = [metric.after(part, groups, n_known) for metric, part in self._metrics(memory.x)]
        super().absorb(head, name, memory, rate, turn)
        if self.metrics is not None:
            self.metrics.reset(dict(zip(self._backbones[0].widths, metrics, strict=True)))

    def scorer(self, head: Head, name: str) -> Callable[[Tensor], Tensor]:
        """Fit the task's rows, under today's metrics."""
        assert isinstance(head, DualRidge)
        x, targets, _ = self.heads[name]
        return self._fit(head, [metric for metric, _ in self._metrics(x)], x, targets)[1]

    def features(self, identity: Tensor, x: Tensor) -> Tensor:
        """Refuse: a backbone's features are scaled within each task."""
        raise InputError("Online-to-batch conversion needs a Dictionary or a Bank.")

    def _metrics(self, x: Tensor) -> list[tuple[Metric, Tensor]]:
        """Return each backbone's metric with its columns of ``x``, if metrics are learned."""
        if self.metrics is None:
            return []
        parts = zip(self._backbones[0].widths, self._backbones[0](x), strict=False)
        return [(self.metrics.get(name) or Metric.empty(part), part) for name, part in parts]

    def _fit(
        self, head: DualRidge, metrics: list[Metric], rows: Tensor, targets: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return each row's fit from the earlier ones ``(members, n, columns)``, and a scorer."""
        kernels = _Kernels(self._backbones[0], metrics, rows)
        online, weights, centred = [], [], targets - head.prior_mean
        # One member is solved at a time, as each takes n x n numbers.
        for gram in kernels(rows):
            gram.diagonal().add_(head.penalty)
            factor = torch.linalg.cholesky(gram)
            innovations = torch.linalg.solve_triangular(factor, centred, upper=False)
            online.append(targets - innovations * factor.diagonal()[:, None])
            weights.append(torch.linalg.solve_triangular(factor.T, innovations, upper=True))

        def score(x: Tensor) -> Tensor:
            fits = torch.stack(list(map(torch.matmul, kernels(x), weights)))
            return head.scores(fits + head.prior_mean)

        return torch.stack(online), score


class _Kernels:
    """Each member's inner products ``(m, n)`` of any rows with a task's, and 1 for an intercept."""

    def __init__(self, backbones: Backbones, metrics: list[Metric], rows: Tensor) -> None:
        self._backbones, self._metrics = backbones, metrics
        views = self._views(rows)
        self._centres = {key: view.mean(0) for key, view in views.items()}
        self._duals = {}
        for key, view in views.items():
            centred = view - self._centres[key]
            # So that backbones compare fairly, the rows of each have a mean squared norm of one.
            size = (
                centred.square().sum() / len(rows) + 1e-12 if key[0] == "task" else 1 / UNIT_SCALE
            )
            self._duals[key] = centred.T / size

    def __call__(self, x: Tensor) -> Iterator[Tensor]:
        views = self._views(x).items()
        products = {key: (view - self._centres[key]) @ self._duals[key] for key, view in views}
        common = products["task", len(self._backbones.widths)] + 1
        for member in self._backbones.members():
            kernel = common
            for index, share in enumerate(member.shares):
                if share:
                    kernel = kernel.add(products[member.scaling, index], alpha=share)
            yield kernel

    def _views(self, x: Tensor) -> dict[tuple[str, int], Tensor]:
        """Return the features by scaling and backbone. The shared columns count as a last one."""
        parts = self._backbones(x)
        views = {("task", index): part for index, part in enumerate(parts)}
        for index, metric in enumerate(self._metrics):
            views["unit", index] = directions = metric.directions(parts[index])
            views["metric", index] = metric.whitened(directions)
        return views
