"""Optional parts of the report: guarantees, the transfer curve and the results of studies."""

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
        axes.set(xlabel="tasks learned", ylabel=f"{metric} of the evaluation tasks")
        drawing = plots.svg(axes)
    line = (
        f"On tasks that were solved but never learned, {metric} went from {number(first)} after "
        f"task {curve['tasks'].iloc[0]:,} to {number(last)} after the last."
    )
    return Section(
        "evaluation", "Transfer curve", {"first": first, "last": last}, [line], (), [drawing]
    )


def forgetting_section(summary: Mapping[str, Any], tasks: pd.DataFrame) -> Section:
    """Set what each task lost after its arrival beside what it lost under fine-tuning."""
    name, other = summary["learner"], summary["baselines"]["fine_tuning"]
    with plots.drawing() as axes:
        for label, prefix in ((name, ""), ("fine_tuning", "fine_tuning_")):
            change = tasks[f"{prefix}score"] - tasks[f"{prefix}arrival"]
            smooth = change.rolling(plots.smoothing(len(tasks)), center=True, min_periods=1).mean()
            axes.plot(np.arange(1, len(tasks) + 1), smooth, label=label, marker=".")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(
            xlabel="task, in the order learned", ylabel=f"{metric_name(summary)}, end less arrival"
        )
        plots.legend(axes)
        drawing = plots.svg(axes)
    figures = {name: summary["forgetting"], "fine_tuning": other["forgetting"]}
    line = (
        f"On average a task ended {number(summary['forgetting'])} worse than its best, against "
        f"{number(other['forgetting'])} under plain fine-tuning."
    )
    return Section("forgetting_by_learner", "Forgetting", figures, [line], (), [drawing])
