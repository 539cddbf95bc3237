"""The report's section on a learner's guarantees: its bounds on regret or on risk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import singledispatch

import numpy as np
from numpy.typing import ArrayLike

from torch_lifelong.learners import EWALL, EXP3, PACBayes, Portfolio
from torch_lifelong.metrics import certify, portfolio_regret, transfer_risk
from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.report.text import number
from torch_lifelong.representations import Backbones

VACUOUS = "This bound is vacuous: no loss can be that large."


@singledispatch
def guarantee(learner: object, **circumstances: bool) -> Section | None:
    """Return the learner's section, if it has one. See ``transfer_risk`` for the keywords."""
    return None


@guarantee.register
def _certificate(learner: EWALL, **_: bool) -> Section:
    """Say what was measured, and what is proved or why nothing is."""
    certificate = certify(learner)
    how = "exact" if certificate.exact else "not exact, so the true regret may be higher"
    lines = [
        f"Mean online loss is {number(certificate.online_loss)}, against "
        f"{number(certificate.comparator_loss)} for {certificate.comparator} ({how}): "
        f"a regret of {number(certificate.regret)}."
    ]
    if certificate.bound is None:
        lines += _unclaimed(certificate.failures)
    else:
        whose = "The exact posterior's regret" if certificate.of_exact_posterior else "The regret"
        lines.append(f"{whose} is proved to be at most {number(certificate.bound)}.")
        if certificate.of_exact_posterior:
            lines.append("The sampler only approximates that posterior.")
        if certificate.vacuous:
            lines.append(VACUOUS)
    bounds = None if certificate.bound is None else certificate.bound_curve
    drawing = _regret_plot(certificate.regret_curve, bounds)
    figures, table = certificate.figures(), []
    if isinstance(learner.representation, Backbones):
        names = [member.name for member in learner.representation.members()]
        weights = dict(zip(names, learner.weights().tolist(), strict=True))
        means = learner.committee.weights.value.totals / len(learner.names)
        losses = dict(zip(names, means.tolist(), strict=True))
        figures |= {"weights": weights, "losses": losses}
        lines[:0] = _best_of_backbones(learner.representation, losses)
        rows = ([name, number(losses[name]), f"{weights[name]:.1%}"] for name in names)
        table = [["member", "online loss", "weight"], *rows]
    return Section("certificate", "Regret", figures, lines, table, [drawing])


def _best_of_backbones(backbones: Backbones, losses: dict[str, float]) -> list[str]:
    lines = [f"The best backbone alone is {min(backbones.widths, key=losses.__getitem__)}."]
    if backbones.combine:
        lines.append(
            f"The best member is '{min(losses, key=losses.__getitem__)}'. A member with a learned "
            "metric is scored on each task with the metric that it had before that task."
        )
    return lines


@guarantee.register
def _partial_feedback(learner: EXP3, **_: bool) -> Section | None:
    if not learner.totals:
        return None
    proof = certify(learner)
    lines = [
        f"The mean loss was {number(proof.online_loss)}, against {number(proof.comparator_loss)} "
        f"for {proof.comparator}. That estimate is noisy, and tends to be too low."
    ]
    if proof.bound is None:
        lines += _unclaimed(proof.failures)
    else:
        lines.append(f"The expected regret is proved to be at most {number(proof.bound)}.")
        if proof.vacuous:
            lines.append(VACUOUS)
    weights = dict(zip(learner.member_names, learner.weights().tolist(), strict=True))
    draws = Counter(map(learner.member_of, learner.names))
    table = [[name, f"{draws[i]:,}", f"{w:.1%}"] for i, (name, w) in enumerate(weights.items())]
    drawing = _regret_plot(proof.regret_curve, proof.bound_curve if proof.bound else None)
    figures, header = proof.figures() | {"weights": weights}, ["member", "tasks", "weight now"]
    return Section("certificate", "Regret", figures, lines, [header, *table], [drawing])


@guarantee.register
def _portfolio(learner: Portfolio, **_: bool) -> Section | None:
    if not learner.rounds:
        return None
    record, weights = portfolio_regret(learner), learner.weights()
    regret, bound = float(record.regrets[-1]), float(record.bounds[-1])
    losses = dict(zip(record.members, record.losses.mean(0).tolist(), strict=True))
    lines = [
        f"The best member was {record.best}. The mean regret to it is {number(regret)}, and is "
        f"proved to be at most {number(bound)}.",
        "That covers the clipped loss on the rows held out within each task, not the final score.",
    ]
    if bound >= 1:
        lines.append(VACUOUS)
    table = [[name, number(losses[name]), f"{weights[name]:.1%}"] for name in record.members]
    with plots.drawing(2.8) as axes:
        tasks = np.arange(1, len(record.weights) + 2)
        history = np.vstack([record.weights, list(weights.values())])
        axes.stackplot(tasks - 1, history.T, labels=record.members)
        axes.set(ylim=(0, 1), xlim=(0, len(tasks) - 1))
        drawing = plots.svg(axes, xlabel="tasks scored", ylabel="weight")
    drawings = [drawing, _regret_plot(record.regrets, record.bounds)]
    figures = {"best": record.best, "regret": regret, "bound": bound, "losses": losses}
    figures["weights"] = weights
    header = ["member", "clipped loss", "weight now"]
    return Section("portfolio", "Members", figures, lines, [header, *table], drawings)


@guarantee.register
def _pac_bayes(learner: PACBayes, **circumstances: bool) -> Section:
    risk = transfer_risk(learner, 0.05, **circumstances)
    if risk.bound is None:
        lines = _unclaimed(risk.failures)
    else:
        lines = [
            f"With probability {1 - risk.delta:.0%}, weights drawn about a new task's fit have a "
            f"mean min(error², 1) of at most {number(risk.bound)}. Their mean squared training "
            f"error, not cut off, is {number(risk.training_risk)}.",
            "This assumes that the tasks, and the rows of each, are independent draws.",
        ]
        if risk.vacuous:
            lines.append(VACUOUS)
    return Section("transfer_risk", "Risk on future tasks", asdict(risk), lines)


def _unclaimed(failures: Sequence[str]) -> list[str]:
    return ["No bound is claimed, as these assumptions fail:", *(f"- {text}." for text in failures)]


def _regret_plot(regret_curve: ArrayLike, bound_curve: ArrayLike | None) -> str:
    regrets = np.asarray(regret_curve)
    tasks = np.arange(1, len(regrets) + 1)
    with plots.drawing() as axes:
        axes.plot(tasks, regrets, label="regret", marker="." if len(tasks) < 30 else "")
        if bound_curve is not None:
            bounds = np.asarray(bound_curve)
            axes.plot(tasks, bounds, label="bound", marker="o", markevery=[-1])
            small = max(abs(regrets[-1]), bounds[-1] / 1e3, 1e-12)
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(small)))
            axes.yaxis.set_major_formatter("{x:g}")
        axes.axhline(0, color="black", linewidth=0.8)
        return plots.svg(axes, xlabel="tasks learned", ylabel="mean regret per task")
