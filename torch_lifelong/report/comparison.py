"""The tables and plots of a comparison."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from torch_lifelong.errors import InputError
from torch_lifelong.metrics.comparison import Curves, Estimate, mean_estimate, saving_estimates
from torch_lifelong.metrics.scores import Measure
from torch_lifelong.report import plots, text
from torch_lifelong.report.sections import Section

FEWEST_SEEDS = 20  # With fewer seeds than this, no verdict is given on a curriculum's saving.
MOST_SEEDS_SHOWN = 5  # With up to this many seeds, a scenario's table shows each seed's score.
COVERS = {
    "seed": "The interval covers the luck of the split, not that of drawing this data set.",
    "origin": "The interval covers how the gain differs from one period to another.",
    "task": "Seeds do not change this split, so the interval covers how the gain differs by task.",
}


def by_task(scores: Iterable[Mapping[str, float]], entries: Iterable[str]) -> pd.DataFrame:
    """Average each entry's scores of each task over its runs."""
    runs = pd.DataFrame(list(scores), list(entries))
    return runs.groupby(level=0, sort=False).mean().T.rename_axis("task")


def differences(
    scores: pd.DataFrame, measure: Measure, validation: bool, costs: pd.DataFrame | None = None
) -> Section:
    """Compare each column of ``scores`` with the first. The index's name says what a row is."""
    scores, unit = _defined(scores), scores.index.name
    first, sign = scores.columns[0], 1 if measure.higher_is_better else -1
    paired = sign * scores.sub(scores[first], axis=0) + 0.0
    gains = {name: mean_estimate(paired[name].to_numpy()) for name in scores}
    metric = text.metric_name({"metric": measure.name, "scenario": measure.scenario})
    table = [["", metric, "gain on the first", "95% interval", ""]]
    table += [
        [name, text.number(scores[name].mean()), *(["", "", ""] if name == first else _cells(gain))]
        for name, gain in gains.items()
    ]
    if measure.scenario and unit == "seed" and len(scores) <= MOST_SEEDS_SHOWN:
        table[0] += [f"seed {seed}" for seed in scores.index]
        for row in table[1:]:
            row += map(text.number, scores[row[0]])
    if costs is not None:
        table[0] += ["seconds", "kB"]
        for row in table[1:]:
            row += [f"{costs['seconds'][row[0]]:.2f}", f"{costs['n_bytes'][row[0]] / 1e3:,.0f}"]
    lines = [
        f"{unit.capitalize()}s: {len(scores)}, each with the same split for all. "
        "A positive gain is better.",
        COVERS[unit],
        "These are validation rows."
        if validation
        else "These are test rows. To choose among settings, use data.validate=true.",
    ]
    with plots.drawing(1.1 + 0.45 * len(gains)) as axes:
        for place, (name, gain) in enumerate(gains.items()):
            values = paired[name]
            axes.plot(values, np.full(len(values), place + 0.2), ".", color=plots.GREY, alpha=0.5)
            axes.errorbar(gain.value, place, xerr=gain.high - gain.value, fmt="o", color=plots.BLUE)
        axes.set_yticks(range(len(gains)), list(gains))
        axes.axvline(0, color="black", linewidth=0.8)
        xlabel = f"{metric} gained on the first: each {unit}, and the mean"
        drawing = plots.svg(axes, xlabel=xlabel, ylim=(len(gains) - 0.4, -0.5))
    figures = {
        name: {"score": scores[name].mean(), "gain": gain.plain()} for name, gain in gains.items()
    }
    return Section("learners", "Paired differences", figures, lines, table, [drawing])


def savings(
    points: pd.DataFrame, column: str, measure: Measure, published: Mapping[str, float]
) -> Section:
    """Measure each curriculum's saving on the first, which is random order.

    Args:
        points: A row for each ``seed``, ``entry`` and number of ``tasks``.
        column: The score to use: of all evaluation tasks, or of the targets.
        measure: What the score is.
        published: Savings in percent to show beside ours, by entry.
    """
    sign, warm_up = 1 if measure.higher_is_better else -1, int(points["warm_up"].max())
    scores = _defined(points.pivot(index="seed", columns=["entry", "tasks"], values=column))
    rows = points.pivot(index="seed", columns=["entry", "tasks"], values="rows").loc[scores.index]
    curves = {
        name: Curves(sign * scores[name].to_numpy(), rows[name].to_numpy())
        for name in points["entry"].unique()
    }
    reference, *others = curves
    steps = scores[reference].columns.to_numpy()
    header = ["", "tasks saved, %", "95% interval", "", "rows saved, %", "95% interval"]
    table = [[*header, "poster" if published else ""]]
    figures = {}
    for name in others:
        tasks, labels = saving_estimates(steps, curves[name], curves[reference], warm_up)
        figures[name] = {"tasks": tasks.plain(), "rows": labels.plain()}
        cells = [*_cells(tasks, 100), *_cells(labels, 100)[:2]]
        table.append([name, *cells, str(published.get(name, ""))])

    metric = text.metric_name({"metric": measure.name, "scenario": measure.scenario})
    drawings, shown = [], steps >= warm_up
    for relative in (False, True):
        with plots.drawing(4) as axes:
            for rank, (name, curve) in enumerate(curves.items()):
                mean = curve.quality.mean(0)
                values = mean - curves[reference].quality.mean(0) if relative else sign * mean
                colour, dashes = "black" if name == reference else None, "-" if rank <= 9 else "--"
                axes.plot(steps[shown], values[shown], label=name, color=colour, linestyle=dashes)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
            ylabel = f"{metric} gained on random order" if relative else metric
            drawings.append(plots.svg(axes, xlabel="tasks learned", ylabel=ylabel))
    lines = [
        f"Seeds: {len(scores)}. Tasks in the pool: {steps[-1]}; taken at random first: {warm_up}.",
        "A saving is how much less it takes to match random order, over half of the pool.",
    ]
    if len(scores) < FEWEST_SEEDS:
        lines.append(
            f"With fewer than {FEWEST_SEEDS} seeds the intervals are too narrow to judge by."
        )
        for row in table[1:]:
            row[3] = ""
    if column == "score":
        return Section("savings", "On the evaluation tasks", figures, lines, table, drawings)
    return Section("targeted_savings", "On the target tasks", figures, lines, table, drawings)


def _defined(scores: pd.DataFrame) -> pd.DataFrame:
    if scores.dropna().empty:
        raise InputError("No seed gave a score: the held-out rows are too few, or of one class.")
    return scores.dropna()


def _cells(estimate: Estimate, percent: int | None = None) -> list[str]:
    value, low, high = (f"{percent * x:z.0f}" if percent else text.number(x) for x in estimate)
    if math.isnan(estimate.low):
        return [value, "-", "unclear"]
    verdict = "better" if estimate.low > 0 else "worse" if estimate.high < 0 else "unclear"
    return [value, f"{low} to {high}", verdict]
