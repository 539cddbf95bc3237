"""Optional parts of the report: the transfer curve, forgetting, bandits and online scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import MaxNLocator

from torch_lifelong.data.target import Target
from torch_lifelong.metrics.scores import area_under_curve
from torch_lifelong.report import plots
from torch_lifelong.report.text import metric_name, number

PLAYERS = {"regret": "with the learned prior", "afresh_regret": "started afresh"}
MOST_POINTS = 300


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


def bandit_section(bandits: pd.DataFrame) -> Section:
    """Show the regret per round over all bandits, and over the last quarter of them."""
    parts = {"all": bandits, "last_quarter": bandits[len(bandits) * 3 // 4 :]}
    players = [key for key in PLAYERS if key in bandits]
    figures = {
        name: {key: float(part[key].sum() / part["rounds"].sum()) for key in players}
        for name, part in parts.items()
    }
    with plots.drawing() as axes:
        for key in players:
            totals = np.concatenate([[0], bandits[key].cumsum()])
            axes.plot(np.arange(len(totals)), totals, label=PLAYERS[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        drawing = plots.svg(axes, xlabel="bandit tasks played", ylabel="summed regret")
    line = (
        f"Tasks played as bandits: {len(bandits):,}, with {bandits['rounds'].sum():,} rounds. "
        "Regret is the reward of a round's best action less that of the one taken."
    )
    table = [[PLAYERS[key], *(number(each[key]) for each in figures.values())] for key in players]
    header = ["regret per round", "all", "last quarter"]
    return Section("bandits", "Bandits", figures, [line], [header, *table], [drawing])


def online_section(rows: pd.DataFrame, target: Target, summary: Mapping[str, Any]) -> Section:
    """Score the learner and its baselines over all rows together, and along the stream."""
    rows, metric = rows[rows["prediction"].notna()], metric_name(summary)
    prefixes = {summary["learner"]: ""} | {
        name: f"{name}_" for name in summary["baselines"] if name != summary["learner"]
    }

    def score(part: pd.DataFrame, prefix: str) -> float:
        truth, predictions = part["target"], part[f"{prefix}prediction"]
        if not target.likelihood.has_classes:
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
