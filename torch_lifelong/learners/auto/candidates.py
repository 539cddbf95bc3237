"""Fit each representation to a sample, and have it predict the sample's rows as if unseen."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.bank import ALONE, KNOWN, LATER, NEW
from torch_lifelong.learners.auto.fitting import TASK_FOLDS, Fit
from torch_lifelong.learners.auto.links import IDENTITY, LINKS, LOG, LOG_NORMAL, LOGIT
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.stacking import log_density
from torch_lifelong.learners.auto.terms import Design, Designs, pairs_of, without_curves

ROWS_FOR_CURVES = 30
# Steps of a fit and of a quick one, and those that a fit goes on for once rows are hidden from it.
STEPS, QUICK_STEPS, FURTHER_STEPS = 8, 5, 1
# The gain of logarithms, in nats a row, at which the plain scale gets no interactions.
CLEAR_GAIN = 0.2


class Candidate(NamedTuple):
    """A fitted member, and the evidence on it."""

    member: Member
    held_out: Tensor  # (3, n, 2) the means and variances of the sample's rows, in each case
    effects: Tensor  # of the shared terms that are single columns of the basis
    curves: dict[int, list[Tensor]]  # the shared scores that went with the held-out cases
    design: Design


def candidates(sample: Sample) -> dict[str, Candidate]:
    """Fit all that apply. The one that shares nothing is last."""
    y, likelihood = sample.y, sample.likelihood
    link = IDENTITY if likelihood.is_gaussian else LOGIT if likelihood.has_classes else LOG
    found = {"linear": _fit(sample, _designs(sample, link).linear(), link)}
    gain = -math.inf  # of logarithms, in nats a row
    if len(y) >= ROWS_FOR_CURVES:
        if link == IDENTITY and y.min() >= 0 and y.max() > 2 * y.min():
            logs = _fit(sample, _designs(sample, LOG_NORMAL).linear(), LOG_NORMAL)
            gain = _log_density(sample, logs) - _log_density(sample, found["linear"])
        found |= _curved(sample, link, found["linear"], interact=gain < CLEAR_GAIN)
    # Growth in proportion shows in a forecast more than between the rows seen.
    if gain > (-0.5 if sample.later.any() else 0.0):
        family = {"linear": logs} | _curved(sample, LOG_NORMAL, logs, interact=True)
        found |= {f"{name} in logs": each for name, each in family.items()}
    if link == IDENTITY:
        found[ALONE] = _fit(sample, _designs(sample, link).alone(), link)
    return found


def _designs(sample: Sample, link: int) -> Designs:
    return Designs(sample.basis, in_logs=link != IDENTITY)


def _curved(
    sample: Sample, link: int, linear: Candidate, *, interact: bool
) -> dict[str, Candidate]:
    designs = _designs(sample, link)
    curves = _fit(sample, designs.curves(designs.ranked(sample.base, linear.effects)), link)
    found = {"curves": curves}
    if interact:
        design = designs.interactions(designs.ranked(sample.base, curves.effects), curves.design)
        found["interactions"] = _fit(sample, design, link, curves)
    if sample.later.any() and (lines := without_curves(curves.design)) != curves.design:
        found["drift"] = _fit(sample, lines, link)
    return found


def _log_density(sample: Sample, candidate: Candidate) -> float:
    return float(log_density(candidate.held_out[[KNOWN, NEW]], sample.y).mean())


def _unfitted(sample: Sample, link: int, earlier: Candidate | None) -> tuple[Member, Tensor]:
    """Return a member with only its units and bounds, and the variance of its scores."""
    y, base = sample.y, sample.base
    centre, scale, level, variance, highest = 0.0, 1.0, 0.0, 1.0, math.inf
    if link == IDENTITY:
        centre = float(y.median())
        apart = (y - centre).abs()
        # One wild target must not set the scale.
        scale = float(apart.clamp_max(10 * apart.quantile(0.9)).square().mean().sqrt())
        scale = scale or float(apart.max()) or abs(centre) or 1.0
    elif link != LOGIT:
        if link == LOG_NORMAL and y.min() == 0:
            centre = -float(y[y > 0].quantile(0.1))
        scores = LINKS[link].start(y - centre) - sample.exposure.log()
        level, highest = float(scores.mean()), float(scores.max() - scores.mean())
        variance = float(scores.var()) if link == LOG_NORMAL else 1.0
    curve = torch.zeros_like(base[0])
    if earlier:
        std, mean = torch.std_mean(base @ earlier.effects, correction=0)
        curve = torch.cat([earlier.effects[:1] - mean, earlier.effects[1:]]) / std.clamp_min(1e-6)
    low, high = torch.cat([base, (base @ curve)[:, None]], 1).aminmax(dim=0)
    margin = torch.full_like(low, math.inf)
    margin[-1] = 0
    if link in (LOG, LOG_NORMAL):  # where a line that goes on would be raised to a power
        lines = 1 + (~sample.basis.is_time).nonzero()[:, 0]
        margin[lines] = 0.1 * (high - low)[lines]
    units, bounds = (
        y.new_tensor([centre, scale, level, highest]),
        torch.stack([low - margin, high + margin]),
    )
    return Member(y.new_zeros(link), units, curve, bounds, *[y[:0]] * 9), y.new_tensor(variance)


def _laid_out(member: Member, design: Design) -> Member:
    shared, own = design.shared, design.correlated + design.own
    return member._replace(shared=pairs_of(shared, member.units), own=pairs_of(own, member.units))


def _adopted(member: Member, fit: Fit) -> Member:
    factors = [torch.stack([heads.noise, heads.factors[1]]) for heads in fit.heads]
    typical = torch.cat(factors, 1).log().mean((1, 2)).exp()
    member = _laid_out(member, fit.design)
    return member._replace(
        beta=fit.beta, beta_root=fit.root, typical=typical, **fit.prior._asdict()
    )


def _fit(sample: Sample, design: Design, link: int, earlier: Candidate | None = None) -> Candidate:
    member, variance = _unfitted(sample, link, earlier)
    exposures, layout = sample.padded(sample.exposure), sample.layout
    weights = [sample.weights[each.rows] * each.real for each in layout]
    heads = map(
        _laid_out(member, design).heads, sample.bases, sample.padded(sample.y), exposures, weights
    )
    fit = Fit(design, list(heads), variance).run(QUICK_STEPS if sample.is_quick else STEPS)
    member = _adopted(member, fit)
    single = (member.shared[1] == 0) & (member.shared[0] >= 0)
    effects = torch.zeros_like(member.curve).index_put(
        (member.shared[0, single],), fit.beta[single]
    )

    def columns(case: int) -> list[tuple[Tensor, Tensor]]:
        """Return ``P`` and ``Z``, with a curve that knows nothing of the rows that are held out."""
        bases = sample.past_bases if case == LATER else sample.bases
        if not earlier:
            return (
                list(map(member.columns, bases))
                if case == LATER
                else [(h.p, h.z) for h in fit.heads]
            )
        std, mean = torch.std_mean(sample.base @ earlier.effects, correction=0)
        curves = [(each - mean) / std.clamp_min(1e-6) for each in earlier.curves[case]]
        return list(map(member.columns, bases, curves))

    def hidden(rows: Tensor, case: int) -> Tensor:
        past = fit.without(
            sample.padded(rows), columns(case), 0 if sample.is_quick else FURTHER_STEPS
        )
        then, curves[case] = _adopted(member, past), [heads.p @ past.beta for heads in past.heads]
        return sample.unpadded(
            [
                then.predict(heads.p, heads.z, exposure, heads.posterior(past.root))
                for heads, exposure in zip(past.heads, exposures, strict=True)
            ]
        )

    unseen = columns(NEW)
    folds = [sample.task_lots[each.tasks] % TASK_FOLDS for each in layout]
    scores = fit.for_new_tasks(folds, [p for p, _ in unseen])
    curves = {NEW: [each[0] for each in scores]}
    new = list(map(member.for_new_task, scores, [z for _, z in unseen], exposures))
    known = sample.unpadded(list(map(member.left_out, fit.heads, exposures)))
    for case, fold in enumerate(sample.folds, NEW + 1):
        known = hidden(fold, case).where(fold[:, None], known)
    later = hidden(sample.later, LATER) if sample.later.any() else known
    held_out = torch.stack([known, later, sample.unpadded(new)])
    return Candidate(member, held_out, effects, curves, fit.design)
