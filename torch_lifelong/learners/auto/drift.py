"""Processes in time, written as columns whose weights are their independent innovations.

Time is scaled so that the rows of the last refit span 0 to 1. A process has a column for each
interval between knots, and a last one that is zero up to the last knot and then grows as the
process's standard deviation does. No row informs that one, so intervals widen with the horizon.
"""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

TREND_MEMORY = 0.3
HARMONICS = 6
# Lengths of common cycles, in steps: quarters, days, months, hours, weeks.
CYCLES = (2, 3, 4, 5, 6, 7, 12, 13, 24, 26, 48, 52, 365.25 / 7, 96, 168, 336, 365.25, 8766)


def knots_of(times: Tensor, count: int) -> Tensor:
    """Choose ``(..., count + 1)`` knots among times ``(..., n)``: all, or more of the latest."""
    times = times.sort(-1).values
    rank = torch.nn.functional.pad((times.diff(dim=-1) > 0).cumsum(-1), (1, 0)).to(times)
    last, back = rank[..., -1:], torch.arange(count - 1, -1, -1, device=times.device).to(times)
    spare = (last - (count - 1)).clamp_min(0)
    wanted = (last - back - (spare * (back / max(count - 1, 1)) ** 2).round()).clamp_min(0)
    knots = times.gather(-1, torch.searchsorted(rank, wanted))
    return torch.cat([knots[..., :1].clamp_max(0), knots], -1)


def processes(times: Tensor, knots: Tensor, memory: Tensor) -> Tensor:
    """Return ``(..., n, 3 * knots)``: a random walk, a damped trend and a return to the mean."""
    starts, ends = knots[..., None, :-1], knots[..., None, 1:]
    t, steps = times[..., None], ends - starts
    since, ahead = (t - starts).clamp_min(0), (t - knots[..., None, -1:]).clamp_min(0)
    ramps = (since / steps.clamp_min(1e-12)).clamp_max(1)
    after = (t - ends).clamp_min(0)

    def damped(span: Tensor) -> Tensor:
        return -TREND_MEMORY * (-span / TREND_MEMORY).expm1()

    fresh = -(-2 * torch.cat([steps[..., :1] + math.inf, steps[..., 1:]], -1) / memory).expm1()
    first = (-(t - ends[..., :1]).abs() / memory).exp()
    shocks = torch.cat([first, (ramps * (-after / memory).exp())[..., 1:]], -1) * fresh.sqrt()
    # Where every time seen is a knot, nothing has been seen of what lies between two of them.
    unseen = (steps[..., 1:] == 0).any(-1, keepdim=True)
    bridge = ramps * (1 - ramps) * steps * unseen
    outside = ahead + (starts[..., :1] - t).clamp_min(0)
    walk = ramps * steps.sqrt(), (outside + bridge.sum(-1, keepdim=True)).sqrt()
    bends = damped(outside).square() * outside + (bridge.square() * steps).sum(-1, keepdim=True)
    trend = damped(since) * steps.sqrt() * 3, (3 * bends).sqrt()
    rest = (1 - shocks.square().sum(-1, keepdim=True)).clamp_min(0) * (unseen | (outside > 0))
    return torch.cat([*walk, *trend, shocks, rest.sqrt()], -1)


def seasons(times: Tensor, frequencies: Tensor) -> Tensor:
    """Return ``(..., n, 2 * frequencies)``: each one's cosine and sine."""
    angles = 2 * math.pi * times[..., None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)


def typical_step(times: Tensor) -> float:
    """Return the mean distance between neighbouring times, gaps aside."""
    steps = times.unique().diff()
    if not len(steps):
        return 1.0
    middle = steps.median()
    return float(steps[(steps < 1.5 * middle) & (steps > middle / 1.5)].mean())


def find_seasons(times: Tensor, tasks: Tensor, values: Tensor) -> Tensor:
    """Return the frequencies of up to two cycles and their harmonics, by a periodogram.

    It reads each task's changes from row to row ``(n,)``, which have no trend.
    """
    step, rows = typical_step(times), (times, tasks, values)
    t, task, value = (each.numpy(force=True) for each in rows)
    order = np.lexsort((t, task))
    moved = (np.diff(task[order]) == 0) & (np.diff(t[order]) > 0)
    later, changes = order[1:][moved], np.diff(value[order])[moved]
    lengths = np.array([each for each in sorted({*CYCLES, *range(2, 61)}) if 1.9 * each * step < 1])
    if not len(lengths) or len(later) < 20:
        return times[:0]
    own = np.unique(task[later], return_inverse=True)[1]
    moments, when = np.unique(t[later], return_inverse=True)
    typical = np.sqrt(np.bincount(own, changes**2) / np.bincount(own)).clip(1e-300)
    changes = (changes / typical[own]).clip(-4, 4)

    multiples = np.arange(1, HARMONICS + 1)
    frequencies, shows = multiples / (lengths[:, None] * step), 2 * multiples <= lengths[:, None]
    # A wave counts most for the cycle of its own length, and a common length needs less.
    shares = shows * multiples**-0.25
    needed = np.linalg.norm(shares, axis=1) * np.where(np.isin(lengths, CYCLES), 3.5, 7.0)
    waves, found = np.exp(2j * np.pi * moments[:, None] * frequencies.ravel()), np.zeros(0)
    for _ in range(2):
        powers = _excess_powers(changes, own, when, waves).reshape(2, *shares.shape)
        scores = (powers * shares).sum(-1).max(0) / needed
        if scores.max() <= 1:
            break
        new = frequencies[scores.argmax()][shows[scores.argmax()]]
        found = np.append(found, new[(abs(new[:, None] - found) > 0.5).all(1)])
        fitted = np.exp(2j * np.pi * t[later, None] * found).view(float)
        changes = changes - fitted @ np.linalg.lstsq(fitted, changes, rcond=1e-6)[0]
    return times.new_tensor(found)


def _excess_powers(
    changes: np.ndarray, tasks: np.ndarray, when: np.ndarray, waves: np.ndarray
) -> np.ndarray:
    """Return each wave's power beyond noise: in the tasks' sum, and in what each has besides."""
    sums = np.bincount(when, changes)
    rest = changes - (sums / np.bincount(when))[when]
    common = abs(sums @ waves) ** 2 / (sums @ sums + 1e-9)
    apart = (abs(sparse.csr_array((rest, (tasks, when))) @ waves) ** 2).sum(0) / (
        rest @ rest + 1e-9
    )
    # Under noise, each power has a mean of 1, or of up to 2 since these are differences.
    return np.stack([common - 1.5, (apart - 2.2) * (tasks.max() + 1) ** 0.5 / 2])
