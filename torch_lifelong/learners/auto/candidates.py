"""Which members are tried on a sample. Each builds on a simpler one, and must differ from it."""

from functools import partial

from torch import Tensor

from torch_lifelong.learners.auto.ensemble import ALONE, KNOWN, LATER, NEW
from torch_lifelong.learners.auto.links import (
    IDENTITY,
    LEAST_SQUARES,
    LINKS,
    LOG,
    LOG_NORMAL,
    LOGIT,
    TWEEDIE,
)
from torch_lifelong.learners.auto.sample import Sample
from torch_lifelong.learners.auto.stacking import log_density
from torch_lifelong.learners.auto.terms import Designs, without_curves
from torch_lifelong.learners.auto.validation import Candidate, fit_design
from torch_lifelong.numerics.batches import group_sums

ROWS_FOR_CURVES = 30  # With fewer rows than this, no curves or logarithms are tried.
CLEAR_GAIN = 0.02  # A scale that is this many nats a row behind the other gets no interactions.
TASKS_FOR_SHARED = 4  # The member with no heads is judged on other tasks, and needs this many.
LEAST_GAIN = 0.002  # Interactions are kept if they cut the errors by this share, in some case.
# A candidate is dropped if it differs from a simpler one by less than this share of its errors, in
# every case. It would only slow predictions.
ALIKE_SHARE = 0.055
# A fit is biased if its mean error is this share of its mean absolute error, and this many
# standard errors. The second test is waived if a share of MOSTLY_ZERO of the targets are 0.
BIASED_SHARE, BIASED_STD, MOSTLY_ZERO = 0.15, 2.0, 0.6


def candidates(sample: Sample) -> dict[str, Candidate]:
    """Fit every candidate that suits the sample. ``ALONE``, which shares nothing, is last."""
    y, likelihood = sample.y, sample.likelihood
    link = IDENTITY if likelihood.is_gaussian else LOGIT if likelihood.has_classes else LOG
    families = {link: _linear(sample, link)}
    if len(y) >= ROWS_FOR_CURVES:
        if link == IDENTITY and y.min() >= 0 and y.max() > 2 * y.min():
            logs = _linear(sample, LOG_NORMAL)
            plain = families[link]["linear"]
            # The gain of modelling the target's logarithm, in nats a row.
            gain = _log_density(sample, logs["linear"]) - _log_density(sample, plain)
            # With a time, accept a small loss: proportional growth matters more in a forecast.
            if gain > (-0.5 if sample.later.any() else 0.0):
                families[LOG_NORMAL] = logs
        for scale, family in families.items():
            _add_curves(sample, scale, family)
        fitted_so_far = [candidate for family in families.values() for candidate in family.values()]
        best = max(fitted_so_far, key=partial(_log_density, sample))
        if link != LOGIT and _misses_tail(sample, best):
            return _distinct(sample, _unbiased(sample))
        for scale, family in families.items():
            shortfall = _log_density(sample, best) - _log_density(sample, family["curves"])
            is_best = any(candidate is best for candidate in family.values())
            _add_variants(sample, scale, family, is_best or shortfall < CLEAR_GAIN)
    in_logs = {f"{name} in logs": c for name, c in families.get(LOG_NORMAL, {}).items()}
    fitted = _distinct(sample, families[link] | in_logs)
    if link == IDENTITY:
        fitted[ALONE] = fit_design(sample, _designs(sample, link).alone(), link)
    return fitted


def _unbiased(sample: Sample) -> dict[str, Candidate]:
    """Fit the candidates for a target whose mean lies in its tail.

    One large target can then carry a task's head away, so a member with no heads is offered too.
    """
    link = TWEEDIE if sample.y.min() >= 0 else LEAST_SQUARES
    fitted = _linear(sample, link)
    _add_curves(sample, link, fitted)
    _add_variants(sample, link, fitted, interact=True)
    if link == TWEEDIE and sample.schema.exposure is None:
        fitted["additive"] = _linear(sample, LEAST_SQUARES)["linear"]
    if sample.n_tasks >= TASKS_FOR_SHARED:
        fitted["shared"] = _without_heads(sample, fitted["curves"])
    return fitted


def _linear(sample: Sample, link: int) -> dict[str, Candidate]:
    return {"linear": fit_design(sample, _designs(sample, link).linear(), link)}


def _add_curves(sample: Sample, link: int, fitted: dict[str, Candidate]) -> None:
    designs, linear = _designs(sample, link), fitted["linear"]
    design = designs.curves(designs.ranked(sample.base, linear.effects))
    is_same = design == designs.linear()  # as no feature has over two values
    fitted["curves"] = linear if is_same else fit_design(sample, design, link, linear)


def _add_variants(sample: Sample, link: int, fitted: dict[str, Candidate], interact: bool) -> None:
    """Add the candidates that build on the one with curves: interactions and drift."""
    designs, curves = _designs(sample, link), fitted["curves"]
    if interact and not sample.is_quick:
        design = designs.interactions(
            designs.ranked(sample.base, curves.effects), curves.fit.design
        )
        products = fit_design(sample, design, link, curves, has_curve=True)
        if (_errors(sample, products) < (1 - LEAST_GAIN) * _errors(sample, curves)).any():
            fitted["interactions"] = products
    if sample.later.any() and (lines := without_curves(curves.fit.design)) != curves.fit.design:
        fitted["drift"] = fit_design(sample, lines, link, curves)


def _errors(sample: Sample, candidate: Candidate, target: Tensor | None = None) -> Tensor:
    """Return the sum of absolute differences from the targets, or other values, in each case."""
    target = sample.plausible_y if target is None else target
    differences = (candidate.held_out[..., 0] - target).abs()
    differences[LATER] *= sample.later
    return differences.sum(1)


def _distinct(sample: Sample, fitted: dict[str, Candidate]) -> dict[str, Candidate]:
    """Drop the candidates that predict much as an earlier one does."""
    kept: dict[str, Candidate] = {}
    for name, candidate in fitted.items():
        least = ALIKE_SHARE * _errors(sample, candidate)
        gaps = (_errors(sample, candidate, other.held_out[..., 0]) for other in kept.values())
        if not any((gap <= least).all() for gap in gaps):
            kept[name] = candidate
    return kept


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
    weights = sample.weights * (y == sample.plausible_y)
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
    return Designs(
        sample.basis,
        in_logs=not LINKS[link].is_identity,
        n_rows=len(sample.y),
        n_tasks=sample.n_tasks,
    )


def _log_density(sample: Sample, candidate: Candidate) -> float:
    return float(log_density(candidate.held_out[[KNOWN, NEW]], sample.y).mean())
