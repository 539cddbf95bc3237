"""Processes in time, written as columns whose weights are their independent innovations.

Time is scaled so that the rows of the last refit span 0 to 1. A process has a column for each
interval between knots, and a last one that is zero up to the last knot and then grows as the
process's standard deviation does. No row informs that one, so intervals widen with the horizon.
"""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

TREND_MEMORY = 0.3  # The decay time of a damped trend, as a share of the span of the times.
HARMONICS = 6  # The most waves in one season: its own frequency and the next multiples.
# The lengths in time steps of common cycles, such as 7 days in a week and 8,766 hours in a year.
CYCLES = (2, 3, 4, 5, 6, 7, 12, 13, 24, 26, 48, 52, 365.25 / 7, 96, 168, 336, 365.25, 8766)


def knots_of(times: Tensor, count: int) -> Tensor:
    """Choose ``(..., count + 1)`` knots among times ``(..., n)``, denser toward the latest."""
    times = times.sort(-1).values
    rank = torch.nn.functional.pad((times.diff(dim=-1) > 0).cumsum(-1), (1, 0)).to(times)
    last = rank[..., -1:]
    back = torch.arange(count - 1, -1, -1, device=times.device).to(times)
    spare = (last - (count - 1)).clamp_min(0)
    wanted = (last - back - (spare * (back / max(count - 1, 1)) ** 2).round()).clamp_min(0)
    knots = times.gather(-1, torch.searchsorted(rank, wanted))
    return torch.cat([knots[..., :1].clamp_max(0), knots], -1)


def processes(times: Tensor, knots: Tensor, memory: Tensor) -> Tensor:
    """Return ``(..., n, 3 * knots)``: a random walk, a damped trend and mean-reverting shocks."""
    starts, ends = knots[..., None, :-1], knots[..., None, 1:]
    t, steps = times[..., None], ends - starts
    since_start, since_end = (t - starts).clamp_min(0), (t - ends).clamp_min(0)
    ramps = (since_start / steps.clamp_min(1e-12)).clamp_max(1)
    # The distance before the first knot or after the last.
    outside = (t - knots[..., None, -1:]).clamp_min(0) + (starts[..., :1] - t).clamp_min(0)
    # If every observed time is a knot, a time between two knots gets a Brownian bridge's variance.
    has_bridges = (steps[..., 1:] == 0).any(-1, keepdim=True)
    bridge = ramps * (1 - ramps) * steps * has_bridges
    walk = ramps * steps.sqrt(), (outside + bridge.sum(-1, keepdim=True)).sqrt()

    def damped(span: Tensor) -> Tensor:
        return -TREND_MEMORY * (-span / TREND_MEMORY).expm1()

    bends = damped(outside).square() * outside + (bridge.square() * steps).sum(-1, keepdim=True)
    trend = damped(since_start) * steps.sqrt() * 3, (3 * bends).sqrt()

    # The shocks are an Ornstein-Uhlenbeck process of variance 1, with the decay time ``memory``.
    gaps = torch.cat([steps[..., :1] + math.inf, steps[..., 1:]], -1)
    innovations = -(-2 * gaps / memory).expm1()
    first = (-(t - ends[..., :1]).abs() / memory).exp()
    others = (ramps * (-since_end / memory).exp())[..., 1:]
    shocks = torch.cat([first, others], -1) * innovations.sqrt()
    rest = (1 - shocks.square().sum(-1, keepdim=True)).clamp_min(0) * (has_bridges | (outside > 0))
    return torch.cat([*walk, *trend, shocks, rest.sqrt()], -1)


def seasons(times: Tensor, frequencies: Tensor) -> Tensor:
    """Return ``(..., n, 2 * frequencies)``: the cosine and sine at each frequency."""
    angles = 2 * math.pi * times[..., None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)


def typical_step(times: Tensor) -> float:
    """Return the mean distance between neighbouring times, ignoring unusual distances."""
    steps = times.unique().diff()
    if not len(steps):
        return 1.0
    middle = steps.median()
    return float(steps[(steps < 1.5 * middle) & (steps > middle / 1.5)].mean())


def find_seasons(times: Tensor, tasks: Tensor, values: Tensor) -> Tensor:
    """Return the frequencies of up to two cycles and their harmonics, by a periodogram.

    It reads each task's changes in ``values`` ``(n,)`` from row to row, which have no trend.
    """
    step = typical_step(times)
    t, task, value = (column.numpy(force=True) for column in (times, tasks, values))
    order = np.lexsort((t, task))
    is_step = (np.diff(task[order]) == 0) & (np.diff(t[order]) > 0)
    later, changes = order[1:][is_step], np.diff(value[order])[is_step]
    lengths = np.array([n for n in sorted({*CYCLES, *range(2, 61)}) if 1.9 * n * step < 1])
    if not len(lengths) or len(later) < 20:
        return times[:0]
    task_ids = np.unique(task[later], return_inverse=True)[1]
    moments, time_ids = np.unique(t[later], return_inverse=True)
    typical = np.sqrt(np.bincount(task_ids, changes**2) / np.bincount(task_ids)).clip(1e-300)
    changes = (changes / typical[task_ids]).clip(-4, 4)

    multiples = np.arange(1, HARMONICS + 1)
    frequencies = multiples / (lengths[:, None] * step)
    is_resolved = 2 * multiples <= lengths[:, None]  # at or below the Nyquist frequency
    # Higher harmonics count for less, and a cycle of a common length needs half the evidence.
    shares = is_resolved * multiples**-0.25
    needed = np.linalg.norm(shares, axis=1) * np.where(np.isin(lengths, CYCLES), 3.5, 7.0)
    waves = np.exp(2j * np.pi * moments[:, None] * frequencies.ravel())
    chosen = np.zeros(0)
    for _ in range(2):
        powers = _excess_powers(changes, task_ids, time_ids, waves).reshape(2, *shares.shape)
        scores = (powers * shares).sum(-1).max(0) / needed
        if scores.max() <= 1:
            break
        new = frequencies[scores.argmax()][is_resolved[scores.argmax()]]
        chosen = np.append(chosen, new[(abs(new[:, None] - chosen) > 0.5).all(1)])
        fitted = np.exp(2j * np.pi * t[later, None] * chosen).view(float)
        changes = changes - fitted @ np.linalg.lstsq(fitted, changes, rcond=1e-6)[0]
    return times.new_tensor(chosen)


def _excess_powers(
    changes: np.ndarray, task_ids: np.ndarray, time_ids: np.ndarray, waves: np.ndarray
) -> np.ndarray:
    """Return each wave's power beyond noise, in the sum over tasks and in the tasks' residuals."""
    sums = np.bincount(time_ids, changes)
    rest = changes - (sums / np.bincount(time_ids))[time_ids]
    common = abs(sums @ waves) ** 2 / (sums @ sums + 1e-9)
    by_task = abs(scipy.sparse.csr_array((rest, (task_ids, time_ids))) @ waves) ** 2
    separate = by_task.sum(0) / (rest @ rest + 1e-9)
    # Under noise, each power has a mean of 1, or of up to 2 since these are differences.
    return np.stack([common - 1.5, (separate - 2.2) * (task_ids.max() + 1) ** 0.5 / 2])
