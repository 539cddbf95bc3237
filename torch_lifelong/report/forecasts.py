"""The report's sections on rows that were predicted ahead: the check, and the back-test."""

from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from torch_lifelong.data.parse.cells import row_name
from torch_lifelong.model.analysis.backtest import LAST, MODEL, Backtest
from torch_lifelong.model.analysis.monitoring import Check
from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.report.text import number

MOST_SHOWN = 5  # The most findings of each kind in the check's table.
MOST_LISTED = 100  # The most findings of each kind in ``summary.json``.
MOST_HORIZONS = 12  # The most horizons in the back-test's table.


def check_section(check: Check) -> Section:
    """List the rows that are far off, the columns that moved and the tasks whose errors grew."""
    far = check.rows[check.rows["is_far"]].drop(columns="is_far")
    if "probability" not in far:
        far = far.iloc[(-(far["target"] - far["prediction"]).abs()).argsort(kind="stable")]
    far = far.assign(row=list(map(row_name, far.index)))
    findings = {
        "rows": [(f"{r.row}, task {r.task}", r.target, r.prediction) for r in far.itertuples()],
        "columns": [(f"column {r.column}", r.now, r.before) for r in check.columns.itertuples()],
        "tasks": [
            (f"error of task {r.task}", r.error, r.expected) for r in check.tasks.itertuples()
        ],
    }
    table = [list(map(_cell, row)) for part in findings.values() for row in part[:MOST_SHOWN]]
    line = (
        f"Checked {len(check.rows):,} rows before learning them. Far from their prediction: "
        f"{len(far):,}; columns that moved: {len(check.columns):,}; tasks whose errors grew: "
        f"{len(check.tasks):,}."
    )
    figures: dict[str, Any] = {"n_rows": len(check.rows)}
    parts = {"far_rows": far, "moved_columns": check.columns, "worse_tasks": check.tasks}
    for key, part in parts.items():
        figures |= {f"n_{key}": len(part), key: part[:MOST_LISTED].to_dict("records")}
    header = [["", "found", "expected"]] if table else []
    return Section("check", "Check of the new rows", figures, [line], header + table)


def backtest_section(backtest: Backtest, learner: str) -> Section:
    """Show the errors by horizon, beside the baselines'."""
    overall, horizons, tasks = backtest.overall, backtest.by_horizon, backtest.by_task
    names = {key: learner if key == MODEL else key.replace("_", " ") for key in backtest.losses}
    with plots.drawing() as axes:
        for key, name in names.items():
            axes.plot(horizons[key], marker=".", label=name, zorder=3 if key == MODEL else 2)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0)
        drawing = plots.svg(axes, xlabel="steps ahead", ylabel=backtest.metric)
    shown = horizons[:: -(-len(horizons) // MOST_HORIZONS)]
    rows = [*((f"{step} ahead", row) for step, row in shown.iterrows()), ("all", overall)]
    table = [[backtest.metric, *(names.get(key, key) for key in horizons)]]
    table += [[name, *_figures(row)] for name, row in rows]
    origins = backtest.by_origin
    line = (
        f"Back-test from {len(origins)} origins, {origins.index[0]} to {origins.index[-1]}. It "
        f"beat the last value on {(tasks[MODEL] < tasks[LAST]).sum():,} of {len(tasks):,} tasks."
    )
    figures = {"metric": backtest.metric, **overall.to_dict(), "rows": len(backtest.rows)}
    for key, part in (("by_horizon", horizons), ("by_origin", origins)):
        figures[key] = part.reset_index().to_dict("records")
    lines = [line]
    if "isolated" in names:
        lines.append(
            "The baseline isolated is linear, so a gain over it may come from curves and seasons "
            "as well as from sharing."
        )
    return Section("backtest", "Back-test", figures, lines, table, [drawing])


def _figures(row: pd.Series) -> list[str]:
    forms = {"rows": "{:,.0f}".format, "coverage": "{:.0%}".format}
    return [forms.get(key, number)(value) for key, value in row.items()]


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, float) else str(value)
