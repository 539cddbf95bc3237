"""Optional parts of the report: guarantees, the transfer curve and the results of studies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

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
