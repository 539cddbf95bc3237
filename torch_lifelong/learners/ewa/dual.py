"""Exact weights over backbones, whose features far outnumber a task's rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.state import Records
from torch_lifelong.errors import InputError
from torch_lifelong.heads import Head, OnlineRidge
from torch_lifelong.learners.ewa.ensemble import Trial
from torch_lifelong.learners.ewa.finite import Exact
from torch_lifelong.representations import Backbones


class _Rows(NamedTuple):
    x: Tensor  # (n, d)
    targets: Tensor  # (n, columns)
    means: Tensor  # (members,) mean losses


class Dual(Exact):
    """Runs online ridge through each task's Gram matrix, so it keeps rows and no ``k x k`` heads.

    One Cholesky factor gives every row's prediction from the rows before it. Several columns of
    targets come as one vector, row after row.
    """

    def __init__(self, backbones: Backbones) -> None:
        super().__init__(batch=False)
        self._backbones = (backbones,)  # not a submodule, as the learner holds it
        self.heads = Records(_Rows)

    @property
    def size(self) -> int:
        """The number of members."""
        return max(len(self._backbones[0].widths), 1)

    def attempt(self, head: Head, name: str, x: Tensor, y: Tensor) -> Trial:
        """Predict the new rows, each from the task's earlier ones."""
        n, targets, old = len(x), y.view(len(x), -1), self.heads.get(name)
        if old:
            earlier = pad(old.targets, (0, targets.shape[1] - old.targets.shape[1]))
            x, targets = torch.cat([old.x, x]), torch.cat([earlier, targets])
        factors, score = self._fit(head, x, targets)
        innovations = torch.linalg.solve_triangular(factors, targets, upper=False)
        errors = innovations * factors.diagonal(dim1=1, dim2=2)[..., None]
        unclipped = (targets - errors)[:, -n:].flatten(1)
        scores = head.clipped(unclipped)
        losses = head.criterion(scores, y)
        means = torch.lerp(old.means, losses.mean(1), n / len(x)) if old else losses.mean(1)
        return Trial(scores, losses, score, unclipped.abs().max(), _Rows(x, targets, means))

    def scorer(self, head: Head, name: str) -> Callable[[Tensor], Tensor]:
        """Fit the task's rows."""
        return self._fit(head, *self.heads[name][:2])[1]

    def features(self, identity: Tensor, x: Tensor) -> Tensor:
        """Refuse: a backbone's features are scaled within each task."""
        raise InputError("Online-to-batch conversion needs a Dictionary or a Bank.")

    def _fit(
        self, head: Head, rows: Tensor, targets: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        assert isinstance(head, OnlineRidge)
        split, centre = self._backbones[0], rows.mean(0)
        parts = split(rows - centre)
        # So that backbones compare fairly, the rows of each have a mean squared norm of one.
        duals = [part.T / (part.square().sum() / len(rows) + 1e-12) for part in parts]

        def kernels(x: Tensor) -> Tensor:
            *own, shared = map(torch.matmul, split(x - centre), duals)
            return torch.stack(own) + shared + 1

        ridge = rows.new_full((len(rows),), head.penalty).diag()
        factors = torch.linalg.cholesky(kernels(rows) + ridge)
        weights = torch.cholesky_solve(targets, factors)
        return factors, lambda x: head.clipped((kernels(x) @ weights).flatten(1))
