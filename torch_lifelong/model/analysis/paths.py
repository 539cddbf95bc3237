"""A prediction's parts, from moving the columns of a typical row to a row's values in turn.

The columns move first to last, and then last to first. The mean of both is the Shapley value, if no
three columns interact. Predicting after every column would cost the square of the columns. So a
wide row is predicted only between some stretches of columns, and the gradient divides each
stretch's change among them. A stretch is halved for as long as the gradient fails to explain it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from torch_lifelong.core.contrasts import link
from torch_lifelong.core.learner import Learner
from torch_lifelong.core.predictor import no_grad_or_autocast
from torch_lifelong.data.groups import Groups
from torch_lifelong.model.predictions import means

CELLS = 2**22  # The number of encoded cells that are predicted at a time, roughly.
EXACT_COLUMNS = 32  # Up to this many columns, a row is predicted after each one.
STRETCHES = 8  # The number of stretches into which more columns are cut at first.
# A stretch is halved if the gradient misses more than this share of the norm of the row's parts.
TOLERANCE = 0.01
# If it misses anything, so is one that holds a part above this share, as two errors may cancel.
LARGE_SHARE = 0.2


class Paths(NamedTuple):
    """The ways from one typical row to each of ``n`` rows, as their tasks predict them."""

    learner: Learner[Any]
    groups: Groups
    x: np.ndarray  # (n, d)
    classes: np.ndarray  # (n,) the place among all classes of the one that is explained, or 0
    start: np.ndarray  # (d,)
    turns: np.ndarray  # (d,) the column that each feature moves with; -1 if it is always the row's
    is_smooth: np.ndarray  # (d,) whether a value between two of a feature's has a meaning

    def parts(self) -> np.ndarray:
        """Return ``(n, 1 + columns)``: the baseline and each column's part, on the link's scale."""
        n, k = len(self.x), int(self.turns.max(initial=-1)) + 1
        guesses = self._linear_parts(k) if k > EXACT_COLUMNS else None
        cuts = np.arange(k + 1) if guesses is None else np.arange(STRETCHES + 1) * k // STRETCHES
        forward, backward = self._scores(np.arange(n).repeat(len(cuts)), np.tile(cuts, n))
        sums = np.full((n, k + 1), np.nan)  # of the parts before each cut, plus a constant
        sums[:, cuts] = ((forward - backward) / 2).reshape(n, -1)
        parts = np.diff(sums) if guesses is None else self._refined(sums, guesses)
        return np.column_stack([forward[:: len(cuts)], parts])

    def _refined(self, sums: np.ndarray, guesses: np.ndarray) -> np.ndarray:
        """Add cuts to ``sums`` until the guesses explain each stretch, and return the parts."""
        n, k = guesses.shape
        # What they still miss is divided in proportion to their sizes.
        sizes, is_cut = np.abs(guesses).ravel() + 1e-100, ~np.isnan(sums)
        while True:
            rows, firsts = np.nonzero(is_cut[:, :-1])
            stops, starts = np.nonzero(is_cut[:, 1:])[1] + 1, rows * k + firsts
            missed = sums[rows, stops] - sums[rows, firsts]
            missed -= np.add.reduceat(guesses.ravel(), starts)
            shares = sizes / np.add.reduceat(sizes, starts).repeat(stops - firsts)
            parts = guesses + (shares * missed.repeat(stops - firsts)).reshape(n, k)
            norms = np.linalg.norm(parts, axis=1)[rows]
            is_large = np.maximum.reduceat(np.abs(parts).ravel(), starts) > LARGE_SHARE * norms
            allowed = np.where(is_large, 1e-9, TOLERANCE) * norms
            is_halved = (np.abs(missed) > allowed) & (stops - firsts > 1)
            if not is_halved.any():
                return parts
            rows, cuts = rows[is_halved], (firsts + stops)[is_halved] // 2
            forward, backward = self._scores(rows, cuts)
            sums[rows, cuts], is_cut[rows, cuts] = (forward - backward) / 2, True

    def _scores(self, rows: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Return ``(2, m)``: the scores with the columns before a cut moved, and with the rest."""
        size, scores = max(CELLS // (2 * max(len(self.start), 1)), 1), []
        for at in range(0, len(rows), size):
            chunk, is_before = rows[at : at + size], self.turns < cuts[at : at + size, None]
            is_moved = np.stack([is_before, ~is_before | (self.turns < 0)], 1)
            x = np.where(is_moved, self.x[chunk, None], self.start).reshape(2 * len(chunk), -1)
            values = means(self.learner, groups_of(self.groups, chunk.repeat(2)), x)
            scores.append(values[np.arange(len(x)), self.classes[chunk].repeat(2)])
        joined = torch.from_numpy(np.concatenate(scores))
        return link(self.learner.likelihood, joined).numpy().reshape(-1, 2).T

    def _linear_parts(self, k: int) -> np.ndarray | None:
        """Return ``(n, k)`` by the gradient half way, which is exact for a quadratic score."""
        steps = np.where(self.is_smooth, self.x - self.start, 0)
        try:
            slopes = self._gradients(self.x - steps / 2)
        except RuntimeError:  # Autograd cannot follow this predictor, so every column gets a cut.
            return None
        parts, moves = np.zeros((k, len(self.x))), self.turns >= 0
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        np.add.at(parts, self.turns[moves], (slopes * steps).T[moves])
        return parts.T.copy()

    def _gradients(self, points: np.ndarray) -> np.ndarray:
        learner, groups, likelihood = self.learner, self.groups, self.learner.likelihood
        device, sizes = learner.anchor.device, groups.sizes.tolist()
        is_joint = not likelihood.per_class and learner.suits_batches(likelihood, len(self.start))
        with torch.inference_mode(False), no_grad_or_autocast(device):
            x = torch.tensor(points[groups.order], device=device, requires_grad=True)
            if is_joint:
                predict = learner.batch_predictor(groups.names)
            else:
                predictors = list(map(learner.predictor, groups.names))
            with torch.enable_grad():
                if is_joint:
                    values = predict(x, sizes)
                else:
                    by_task = zip(groups.rows().items(), predictors, x.split(sizes), strict=True)
                    values = torch.cat([self._explained(*at, f(rows)) for at, f, rows in by_task])
                (slopes,) = torch.autograd.grad(link(likelihood, values).sum(), x)
        return slopes.numpy(force=True)[np.argsort(groups.order)]

    def _explained(self, name: str | None, rows: np.ndarray, values: torch.Tensor) -> torch.Tensor:
        """Pick the explained class from a task's predictions, which are of its own classes."""
        if not self.learner.likelihood.per_class:
            return values
        labels, own = self.learner.classes(None), self.learner.classes(name)
        return values[range(len(rows)), [own.index(labels[at]) for at in self.classes[rows]]]


def groups_of(groups: Groups, rows: np.ndarray) -> Groups:
    """Return the groups of some rows, without the tasks that have none of them."""
    present, codes = np.unique(groups.codes[rows], return_inverse=True)
    return Groups([groups.names[code] for code in present], codes)
