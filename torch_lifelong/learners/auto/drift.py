"""Processes in time, written as columns whose weights are their independent innovations.

Time is scaled so that the rows of the last refit span 0 to 1. A process has a column for each
interval between knots, and a last one that is zero up to the last knot and then grows as the
process's standard deviation does. No row informs that one, so intervals widen with the horizon.
"""

import math

import torch
from torch import Tensor

from torch_lifelong.learners.auto.batches import totals
from torch_lifelong.numerics.linalg import cholesky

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

    It reads each task's changes from row to row ``(n,)``, which have no trend: both their sum
    over the tasks, and what each task has besides.
    """
    order = times.argsort(stable=True)
    order = order[tasks[order].argsort(stable=True)]
    times, tasks, step = times[order], tasks[order], typical_step(times)
    moved = (tasks.diff() == 0) & (times.diff() > 0)
    times, tasks, changes = times[1:][moved], tasks[1:][moved], values[order].diff()[moved]
    lengths = [each for each in sorted({*CYCLES, *range(2, 61)}) if 1.9 * each * step < 1]
    if not lengths or len(times) < 20:
        return times[:0]
    own, counts = tasks.unique(return_inverse=True, return_counts=True)[1:]
    when, crowds = times.unique(return_inverse=True, return_counts=True)[1:]
    typical = (totals(changes.square(), own) / counts).sqrt().clamp_min(1e-300)
    changes = (changes / typical[own]).clamp(-4, 4)
    cycles, found = times.new_tensor(lengths), times[:0]
    multiples = cycles[:, None] / cycles
    harmonic = ((multiples - multiples.round()).abs() < 1e-6) & (multiples.round() <= HARMONICS)
    needed = cycles.new_tensor([3.5 if each in CYCLES else 7.0 for each in lengths])
    waves = seasons(times, 1 / (cycles * step)).unflatten(1, (-1, 2))
    for _ in range(2):
        sums = totals(changes, when)
        rest = changes - (sums / crowds)[when]
        common = (changes @ waves.flatten(1)).view(-1, 2).square().sum(1) / sums.square().sum()
        apart = totals(rest[:, None, None] * waves, own).square().sum((0, 2))
        apart = apart / rest.square().sum().clamp_min(1e-300)
        # Under noise, each power has a mean of 1, or of up to 2 since these are differences.
        powers = torch.stack([common - 1.5, (apart - 2.2) * len(counts) ** 0.5 / 2]).nan_to_num()
        scores = (powers @ harmonic.T.to(powers) / harmonic.sum(1).sqrt()).amax(0) / needed
        if not scores.max() > 1:
            break
        length = float(cycles[scores.argmax()])
        new = times.new_tensor(
            [k / length / step for k in range(1, HARMONICS + 1) if 2 * k <= length]
        )
        found = torch.cat([found, new[((new[:, None] - found).abs() > 0.5).all(1)]])
        fitted = seasons(times, found)
        factor = cholesky(fitted.T @ fitted)
        changes = changes - fitted @ torch.cholesky_solve(fitted.T @ changes[:, None], factor)[:, 0]
    return found
