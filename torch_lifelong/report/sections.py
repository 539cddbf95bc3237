"""Optional parts of the report: the transfer curve, forgetting, bandits and online scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from torch_lifelong.report import plots
from torch_lifelong.report.text import metric_name, number


@dataclass(frozen=True)
class Section:
    """A part of the page, which is also printed and put in ``summary.json`` under ``key``."""

    key: str
    title: str
    figures: Mapping[str, Any]
    lines: Sequence[str]
    table: Sequence[Sequence[str]] = ()
    drawings: Sequence[str] = ()


def curve_section(curve: pd.DataFrame, metric: str) -> Section:
    """Show how the evaluation tasks' score moved."""
    first, last = (None if np.isnan(value) else value for value in curve["score"].iloc[[0, -1]])
    with plots.drawing() as axes:
        axes.plot(curve["tasks"], curve["score"], marker="o", markersize=4)
        drawing = plots.svg(
            axes, xlabel="tasks learned", ylabel=f"{metric} of the evaluation tasks"
        )
    line = (
        f"On tasks that were solved but never learned, {metric} went from {number(first)} after "
        f"task {curve['tasks'].iloc[0]:,} to {number(last)} after the last."
    )
    figures = {"first": first, "last": last}
    return Section("evaluation", "Transfer curve", figures, [line], (), [drawing])


def forgetting_section(summary: Mapping[str, Any], tasks: pd.DataFrame) -> Section:
    """Set what each task lost after its arrival beside what it lost under fine-tuning."""
    name, other = summary["learner"], summary["baselines"]["fine_tuning"]
    with plots.drawing() as axes:
        for label, prefix in ((name, ""), ("fine_tuning", "fine_tuning_")):
            change = tasks[f"{prefix}score"] - tasks[f"{prefix}arrival"]
            axes.plot(plots.smoothed(change), label=label, marker=".")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        ylabel = f"{metric_name(summary)}, end less arrival"
        drawing = plots.svg(axes, xlabel="task, in the order learned", ylabel=ylabel)
    figures = {name: summary["forgetting"], "fine_tuning": other["forgetting"]}
    line = (
        f"On average a task ended {number(summary['forgetting'])} worse than its best, against "
        f"{number(other['forgetting'])} under plain fine-tuning."
    )
    return Section("forgetting_by_learner", "Forgetting", figures, [line], (), [drawing])
