"""Fitting each candidate member to a sample, and predicting the sample's rows out of fold."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lifelong.learners.auto.ensemble import ALONE, KNOWN, LATER, NEW
from torch_lifelong.learners.auto.fitting import TASK_FOLDS, Fit
from torch_lifelong.learners.auto.links import (
    IDENTITY,
    LEAST_SQUARES,
    LINKS,
    LOG,
    LOG_NORMAL,
    LOGIT,
    TWEEDIE,
)
from torch_lifelong.learners.auto.member import Member
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.stacking import log_density
from torch_lifelong.learners.auto.terms import Design, Designs, pairs_of, without_curves
from torch_lifelong.numerics.batches import group_sums

ROWS_FOR_CURVES = 30  # With fewer rows than this, no curves or logarithms are tried.
STEPS, QUICK_STEPS = 8, 5  # The iterations of a full fit, and of a quick one.
FOLD_STEPS = 1  # The further iterations of a full fit once a fold's rows are hidden from it.
CLEAR_GAIN = 0.2  # If logs gain this many nats a row, the plain scale gets no interactions.
# A fit is biased if its mean error is this share of its mean absolute error, and this many
# standard errors. The second test is waived if a share of MOSTLY_ZERO of the targets are 0.
BIASED_SHARE, BIASED_STD, MOSTLY_ZERO = 0.15, 2.0, 0.6


class Candidate(NamedTuple):
    """A fitted member, with its out-of-fold predictions."""

    member: Member
    held_out: Tensor  # (3, n, 2) each row's mean and variance in the cases KNOWN, LATER and NEW
    effects: Tensor  # the shared weights of the terms that are single columns of the basis
    curves: dict[int, list[Tensor]]  # the shared scores in LATER, in NEW and then in each row fold
    design: Design


def candidates(sample: Sample) -> dict[str, Candidate]:
    """Fit every candidate that suits the sample. ``ALONE``, which shares nothing, is last."""
    y, likelihood = sample.y, sample.likelihood
    link = IDENTITY if likelihood.is_gaussian else LOGIT if likelihood.has_classes else LOG
    fitted = {"linear": _fit(sample, _designs(sample, link).linear(), link)}
    gain = -math.inf  # of modelling the target's logarithm, in nats a row
    if len(y) >= ROWS_FOR_CURVES:
        if link == IDENTITY and y.min() >= 0 and y.max() > 2 * y.min():
            logs = _fit(sample, _designs(sample, LOG_NORMAL).linear(), LOG_NORMAL)
            gain = _log_density(sample, logs) - _log_density(sample, fitted["linear"])
        fitted |= _curved(sample, link, fitted["linear"], interact=gain < CLEAR_GAIN)
    # With a time, accept a small loss: proportional growth matters more in a forecast.
    if gain > (-0.5 if sample.later.any() else 0.0):
        in_logs = {"linear": logs} | _curved(sample, LOG_NORMAL, logs, interact=True)
        fitted |= {f"{name} in logs": candidate for name, candidate in in_logs.items()}
    if link != LOGIT and len(y) >= ROWS_FOR_CURVES:
        best = max(fitted.values(), key=partial(_log_density, sample))
        if _misses_tail(sample, best):
            return _unbiased(sample)
    if link == IDENTITY:
        fitted[ALONE] = _fit(sample, _designs(sample, link).alone(), link)
    return fitted


def _unbiased(sample: Sample) -> dict[str, Candidate]:
    """Fit the candidates for a target whose mean lies in its tail.

    One large target can then carry a task's head away, so a member with no heads is offered too.
    """
    link = TWEEDIE if sample.y.min() >= 0 else LEAST_SQUARES
    fitted = {"linear": _fit(sample, _designs(sample, link).linear(), link)}
    fitted |= _curved(sample, link, fitted["linear"], interact=True)
    if link == TWEEDIE and sample.schema.exposure is None:
        fitted["additive"] = _fit(sample, _designs(sample, LEAST_SQUARES).linear(), LEAST_SQUARES)
    return fitted | {"shared": _without_heads(sample, fitted["curves"])}


def _without_heads(sample: Sample, candidate: Candidate) -> Candidate:
    """Return a candidate that predicts a known task as this one predicts a new task."""
    member, held_out = candidate.member, candidate.held_out
    bare = member._replace(root=member.root * 0, deviations=member.deviations * 0)
    if not member.link.is_identity:  # The heads' variance raised the mean, so the level must.
        rows = *member.columns(sample.base[None]), sample.exposure[None], None
        units = member.units.clone()
        units[2] += (member.predict(*rows)[..., 0].sum() / bare.predict(*rows)[..., 0].sum()).log()
        bare = bare._replace(units=units)
    return candidate._replace(member=bare, held_out=held_out[NEW].expand_as(held_out))


def _misses_tail(sample: Sample, robust: Candidate) -> bool:
    """Tell whether a robust fit's mean is biased, by more than a few rows or one task explain."""
    y = sample.y
    weights = sample.weights * (y == y.clamp(*sample.target_bounds))
    errors = (y - robust.held_out[KNOWN, :, 0]) * weights
    bias = errors.sum().abs()
    if y.min() == y.max() or bias <= BIASED_SHARE * errors.abs().sum():
        return False
    if (y == 0).double().mean() > MOSTLY_ZERO:  # Even a single other value is then no mistake.
        return True
    by_task = group_sums(errors, sample.tasks, sample.n_tasks)
    is_of_one_task = sample.n_tasks > 2 and by_task.abs().max() > 0.8 * bias
    return bool(bias > BIASED_STD * errors.norm()) and not is_of_one_task


def _designs(sample: Sample, link: int) -> Designs:
    return Designs(sample.basis, in_logs=not LINKS[link].is_identity)


def _curved(sample: Sample, link: int, linear: Candidate, interact: bool) -> dict[str, Candidate]:
    """Fit the candidates that build on the linear one: curves, interactions and drift."""
    designs = _designs(sample, link)
    curves = _fit(sample, designs.curves(designs.ranked(sample.base, linear.effects)), link)
    fitted = {"curves": curves}
    if interact:
        design = designs.interactions(designs.ranked(sample.base, curves.effects), curves.design)
        fitted["interactions"] = _fit(sample, design, link, curves)
    if sample.later.any() and (lines := without_curves(curves.design)) != curves.design:
        fitted["drift"] = _fit(sample, lines, link)
    return fitted


def _log_density(sample: Sample, candidate: Candidate) -> float:
    return float(log_density(candidate.held_out[[KNOWN, NEW]], sample.y).mean())


def _unfitted(sample: Sample, link: int, earlier: Candidate | None) -> tuple[Member, Tensor]:
    """Return a member with only its units, curve and bounds, and the variance of its scores."""
    y, base = sample.y, sample.base
    centre, scale = 0.0, 1.0  # of the target
    level, variance, highest = 0.0, 1.0, math.inf  # of the scores
    clipped = y.clamp(*sample.target_bounds)
    if link == LEAST_SQUARES:
        centre, scale = float(clipped.mean()), float(clipped.std())
    elif link == TWEEDIE:  # In these units the variance equals the mean, as a Poisson count's does.
        scale = float(clipped.var() / clipped.mean())
        level = math.log(clipped.sum() / scale / sample.exposure.sum())
        highest = float((clipped / scale / sample.exposure).max().log()) - level
    elif link == IDENTITY:
        centre = float(y.median())
        distances = (y - centre).abs()
        # Clip the distances, so that one extreme target does not set the scale.
        scale = float(distances.clamp_max(10 * distances.quantile(0.9)).square().mean().sqrt())
        scale = scale or float(distances.max()) or abs(centre) or 1.0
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
    if link in (LOG, LOG_NORMAL, TWEEDIE):  # limit extrapolation, which would be exponentiated
        lines = 1 + (~sample.basis.is_time).nonzero()[:, 0]
        margin[lines] = 0.1 * (high - low)[lines]
    units = y.new_tensor([centre, scale, level, highest])
    units = units if LINKS[link].is_robust else torch.cat([units, sample.target_bounds])
    bounds = torch.stack([low - margin, high + margin])
    return Member(y.new_zeros(link), units, curve, bounds, *[y[:0]] * 9), y.new_tensor(variance)


def _with_design(member: Member, design: Design) -> Member:
    shared, own = design.shared, design.correlated + design.own
    return member._replace(shared=pairs_of(shared, member.units), own=pairs_of(own, member.units))


def _with_fit(member: Member, fit: Fit) -> Member:
    """Return the member with the design, shared weights and prior of a fit."""
    factors = [torch.stack([heads.noise, heads.factors[1]]) for heads in fit.heads]
    typical = torch.cat(factors, 1).log().mean((1, 2)).exp()
    member = _with_design(member, fit.design)._replace(**fit.prior._asdict())
    return member._replace(beta=fit.beta, beta_root=fit.root, typical=typical)


def _fit(sample: Sample, design: Design, link: int, earlier: Candidate | None = None) -> Candidate:
    """Fit one design. The shared score of an ``earlier`` candidate becomes the column ``CURVE``."""
    member, variance = _unfitted(sample, link, earlier)
    targets, exposures = sample.padded(sample.y), sample.padded(sample.exposure)
    weights = [sample.weights[batch.rows] * batch.real for batch in sample.layout]
    heads = map(_with_design(member, design).heads, sample.bases, targets, exposures, weights)
    fit = Fit(design, list(heads), variance).run(QUICK_STEPS if sample.is_quick else STEPS)
    member = _with_fit(member, fit)
    is_single = (member.shared[1] == 0) & (member.shared[0] >= 0)
    effects = torch.zeros_like(member.curve)
    effects[member.shared[0, is_single]] = fit.beta[is_single]

    def columns(case: int) -> list[tuple[Tensor, Tensor]]:
        """Return each batch's ``P`` and ``Z``, with a curve fitted without the held-out rows."""
        bases = sample.past_bases if case == LATER else sample.bases
        if earlier:
            std, mean = torch.std_mean(sample.base @ earlier.effects, correction=0)
            curves = [(scores - mean) / std.clamp_min(1e-6) for scores in earlier.curves[case]]
            return list(map(member.columns, bases, curves))
        if case == LATER:
            return list(map(member.columns, bases))
        return [(heads.p, heads.z) for heads in fit.heads]

    def predict_without(rows: Tensor, case: int) -> Tensor:
        """Refit without the marked rows, record the shared scores, and predict every row."""
        rest = fit.without(sample.padded(rows), columns(case), 0 if sample.is_quick else FOLD_STEPS)
        curves[case] = [heads.p @ rest.beta for heads in rest.heads]
        refitted = _with_fit(member, rest)
        predictions = [
            refitted.predict(heads.p, heads.z, exposure, heads.posterior(rest.root))
            for heads, exposure in zip(rest.heads, exposures, strict=True)
        ]
        return sample.unpadded(predictions)

    new_columns = columns(NEW)
    folds = [sample.task_fold_ids[batch.tasks] % TASK_FOLDS for batch in sample.layout]
    scores = fit.for_new_tasks(folds, [p for p, _ in new_columns])
    curves = {NEW: [moments[0] for moments in scores]}
    new = list(map(member.for_new_task, scores, [z for _, z in new_columns], exposures))
    # Start from the leave-one-out formula, and replace it for the rows of each refitted fold.
    known = sample.unpadded(list(map(member.left_out, fit.heads, exposures)))
    for case, fold in enumerate(sample.folds, NEW + 1):
        known = predict_without(fold, case).where(fold[:, None], known)
    later = predict_without(sample.later, LATER) if sample.later.any() else known
    held_out = torch.stack([known, later, sample.unpadded(new)])
    return Candidate(member, held_out, effects, curves, fit.design)
