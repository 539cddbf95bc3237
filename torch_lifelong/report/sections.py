"""Optional parts of the report: the regret certificate, and the results of studies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.metrics.certificate import Certificate
from torch_lifelong.report import plots
from torch_lifelong.report.text import number


@dataclass(frozen=True)
class Section:
    """A part of the page, which is also printed and put in ``summary.json`` under ``key``."""

    key: str
    title: str
    figures: Mapping[str, Any]
    lines: Sequence[str]
    table: Sequence[Sequence[str]] = ()
    drawings: Sequence[str] = ()


def certificate_section(certificate: Certificate) -> Section:
    """Say what was measured, and what is proved or why nothing is."""
    how = "exact" if certificate.exact else "not exact, so the true regret may be higher"
    lines = [
        f"Mean online loss is {number(certificate.online_loss)}, against "
        f"{number(certificate.comparator_loss)} for {certificate.comparator} ({how}): "
        f"a regret of {number(certificate.regret)}."
    ]
    if certificate.bound is None:
        lines.append("No bound is claimed, as these assumptions fail:")
        lines += [f"- {failure}." for failure in certificate.failures]
    else:
        whose = "The exact posterior's regret" if certificate.of_exact_posterior else "The regret"
        lines.append(f"{whose} is proved to be at most {number(certificate.bound)}.")
        if certificate.of_exact_posterior:
            lines.append("The sampler only approximates that posterior.")
        if certificate.vacuous:
            lines.append("This bound is vacuous: no loss can be that large.")
    return Section(
        "certificate", "Regret", certificate.figures(), lines, drawings=[_plot(certificate)]
    )


def curve_section(curve: pd.DataFrame, metric: str) -> Section:
    """Show how the evaluation tasks' score moved."""
    first, last = (None if np.isnan(value) else value for value in curve["score"].iloc[[0, -1]])
    with plots.drawing() as axes:
        axes.plot(curve["tasks"], curve["score"], marker="o", markersize=4)
        axes.set(xlabel="tasks learned", ylabel=f"{metric} of the evaluation tasks")
        drawing = plots.svg(axes)
    line = (
        f"On tasks that were solved but never learned, {metric} went from {number(first)} after "
        f"the first task to {number(last)} after the last."
    )
    return Section(
        "evaluation", "Transfer curve", {"first": first, "last": last}, [line], (), [drawing]
    )


def _plot(certificate: Certificate) -> str:
    tasks = np.arange(1, len(certificate.regret_curve) + 1)
    with plots.drawing() as axes:
        axes.plot(
            tasks, certificate.regret_curve, label="regret", marker="." if len(tasks) < 30 else ""
        )
        if certificate.bound is not None:
            axes.plot(tasks, certificate.bound_curve, label="bound", marker="o", markevery=[-1])
            small = max(abs(certificate.regret), certificate.bound / 1e3, 1e-12)
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(small)))
            axes.yaxis.set_major_formatter("{x:g}")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel="tasks learned", ylabel="mean regret per task")
        plots.legend(axes)
        return plots.svg(axes)
