"""How well rows were predicted before their labels were seen."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_lifelong.data.columns import Target
from torch_lifelong.metrics.scores import area_under_curve
from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.report.text import metric_name, number

MOST_POINTS = 300


def online_section(rows: pd.DataFrame, target: Target, summary: Mapping[str, Any]) -> Section:
    """Score the learner and its baselines over all rows together, and along the stream."""
    rows, metric = rows[rows["prediction"].notna()], metric_name(summary)
    prefixes = {summary["learner"]: ""} | {
        name: f"{name}_" for name in summary["baselines"] if name != summary["learner"]
    }

    def score(part: pd.DataFrame, prefix: str) -> float:
        truth, predictions = part["target"], part[f"{prefix}prediction"]
        if target.kind == "regression":
            return math.sqrt(((predictions - truth) ** 2).mean())
        if target.kind == "multiclass":
            return float((predictions == truth).mean())
        columns = (part[f"{prefix}probability"], truth == target.classes[1])
        return area_under_curve(*(torch.tensor(each.to_numpy()) for each in columns))

    scores = {}
    ends = np.unique(np.linspace(0, len(rows), MOST_POINTS + 1).astype(int))[1:]
    window = max(len(rows) // 10, 20)
    with plots.drawing() as axes:
        for name, prefix in prefixes.items():
            own = rows[rows[f"{prefix}prediction"].notna()]
            scores[name] = score(own, prefix)
            recent = [score(own[max(end - window, 0) : end], prefix) for end in ends]
            axes.plot(ends, recent, label=name, zorder=2 if prefix else 3)
        drawing = plots.svg(
            axes, xlabel="rows seen", ylabel=f"{metric} of the last {window:,} rows"
        )
    defined = {name: None if math.isnan(value) else value for name, value in scores.items()}
    figures = {"n_rows": len(rows), "score": defined.pop(summary["learner"]), "baselines": defined}
    line = f"{len(rows):,} rows were each predicted before their label was learned."
    table = [["online", metric], *([name, number(value)] for name, value in scores.items())]
    return Section("online", "Online predictions", figures, [line], table, [drawing])
