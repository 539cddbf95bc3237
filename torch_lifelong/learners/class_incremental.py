"""A ridge classifier over all classes so far, from running totals."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.learner import Learner, Predictor
from torch_lifelong.core.state import Slot
from torch_lifelong.core.task import Label, Task
from torch_lifelong.errors import require_count, require_positive
from torch_lifelong.numerics.summary import exact_mean
from torch_lifelong.utils.random import lasting_normal

# The penalties tried, as powers of ten of the features' summed variance.
PENALTIES = (-4.0, 2.0, 25)


class _Totals(NamedTuple):
    """The moments of ``[features, indicators]``, with labels in order of arrival."""

    counts: Tensor  # (labels,)
    mean: Tensor  # (d,)
    scatter: Tensor  # (d, d) about the mean
    cross: Tensor  # (d, labels) likewise

    def merge(self, old: "_Totals | None") -> "_Totals":
        if old is None:
            return self
        more = (0, len(self.counts) - len(old.counts))
        counts, m, n = pad(old.counts, more), old.counts.sum(), self.counts.sum()
        gap, weight = self.mean - old.mean, m * n / (m + n)
        cross = pad(old.cross, more) + self.cross
        return _Totals(
            counts + self.counts,
            old.mean + gap * n / (m + n),
            (old.scatter + self.scatter).addr_(weight * gap, gap),
            cross.addr_(weight * gap, self.counts / n - counts / m),
        )


class ClassIncremental(Learner[None]):
    """Classes arrive over time, and no task is named at prediction: ``predict(None, x)``.

    It is exactly the classifier that all rows at once would give, so it forgets nothing and the
    order does not matter. Given a name, it chooses among that task's classes only.

    Cost: it keeps one ``d x d`` matrix and a vector per class, and no rows. The first prediction
    after an update takes one eigendecomposition.

    Args:
        expansion: Add this many random ReLU features.
        penalty: Over the features' summed variance; by default, by generalised cross-validation.
        seed: Draws the expansion.

    >>> learner = ClassIncremental()
    >>> _ = learner.learn(Task("monday", [[0, 1], [0, 2]], ["cat", "cat"], "multiclass"))
    >>> _ = learner.learn(Task("tuesday", [[1, 0], [2, 0]], ["dog", "dog"], "multiclass"))
    >>> learner.classes(None)[learner.predict(None, [[3, 0]]).argmax()]
    'dog'
    """

    kinds = ("multiclass",)
    is_baseline = True
    needs_names = False

    def __init__(self, expansion: int = 0, penalty: float | None = None, seed: int = 0) -> None:
        super().__init__()
        require_count("expansion", expansion, least=0)
        require_count("seed", seed, least=0)
        require_positive("penalty", penalty, optional=True)
        self.expansion, self.penalty, self.seed = expansion, penalty, seed
        self.totals = Slot(_Totals)
        self._solved: tuple[_Totals, Tensor] | None = None  # a cache

    def fit_task(self, task: Task) -> tuple[Predictor, None]:
        """Put the work off until the solution is used."""
        old, labels = self.totals.peek(), self._labels_with(task)

        def predict(x: Tensor) -> Tensor:
            return self._predictor(self._of(task, labels).merge(old), labels, task.classes)(x)

        return predict, None

    def absorb(self, task: Task, statistics: None) -> None:
        """Add the task's rows to the totals."""
        self.totals.put(self._of(task, self._labels_with(task)).merge(self.totals.peek()))

    def shared_size(self, n_features: int, columns: int) -> int:
        """Count the totals and their spectrum."""
        n_features += self.expansion
        return 4 * n_features * (n_features + columns)

    def predictor(self, name: str | None) -> Predictor:
        """Return the classifier over all classes, or over one task's."""
        return self._predictor(self.totals.value, self.classes(None), self.classes(name))

    def _expander(self, like: Tensor, n_features: int) -> Predictor:
        drawn = lasting_normal(self.seed, n_features, self.expansion)
        matrix = like.new_tensor(drawn / max(n_features, 1) ** 0.5)
        return lambda x: torch.cat([x, (x @ matrix).relu()], 1)

    def _of(self, task: Task, labels: tuple[Label, ...]) -> _Totals:
        z = self._expander(task.x, task.x.shape[1])(task.x)
        targets, mean = task.with_classes(labels).targets(), exact_mean(z)
        z = z - mean
        return _Totals(targets.sum(0), mean, z.T @ z, z.T @ targets)

    def _predictor(
        self, totals: _Totals, labels: tuple[Label, ...], classes: tuple[Label, ...]
    ) -> Predictor:
        if self._solved is None or self._solved[0] is not totals:
            self._solved = (totals, _weights(totals, self.penalty))
        position = {label: place for place, label in enumerate(labels)}
        weights = self._solved[1][:, [position[label] for label in classes]]
        expand = self._expander(weights, len(totals.mean) - self.expansion)
        return lambda x: ((expand(x) - totals.mean) @ weights[1:] + weights[0]).softmax(1)


def _weights(totals: _Totals, penalty: float | None) -> Tensor:
    """Return the logits' weights ``(1 + d, labels)``: the ridge fit over its error variance."""
    values, vectors = torch.linalg.eigh(totals.scatter)
    values, cross, n = values.clamp_min(0), vectors.T @ totals.cross, totals.counts.sum()
    grid = torch.logspace(*PENALTIES, dtype=n.dtype, device=n.device)
    ridges = (grid if penalty is None else n.new_tensor([penalty])) * (values.sum() / n + 1e-100)
    gains = 1 / (values + ridges[:, None])
    explained = (gains * (2 - gains * values)) @ cross.square().sum(1)
    squares = (n - totals.counts.square().sum() / n - explained).clamp_min(0) + 1e-3
    errors = n * squares / (n - 1 - gains @ values).clamp_min(1e-9).square()
    best = errors.argmin()
    weights = torch.cat([totals.counts[None] / n, vectors @ (gains[best, :, None] * cross)])
    return weights * totals.counts.count_nonzero() / errors[best].clamp_max(1)
