"""The files that a finished run leaves."""

from pathlib import Path
from typing import Any

import pandas as pd

from torch_lifelong.curricula import Given, Random
from torch_lifelong.data.write import write_table
from torch_lifelong.metrics.scoreboard import Scoreboard
from torch_lifelong.metrics.scores import MEASURES
from torch_lifelong.model import Model
from torch_lifelong.report import sections, text
from torch_lifelong.report.guarantees import guarantee
from torch_lifelong.report.page import run_page
from torch_lifelong.runs.data import Splits
from torch_lifelong.runs.folder import finish
from torch_lifelong.runs.options import Options


def write_results(
    folder: Path,
    model: Model,
    data: Splits,
    board: Scoreboard,
    options: Options,
    remarks: list[str],
    continued: bool,
) -> tuple[dict[str, Any], list[sections.Section]]:
    """Save the model, the tables and the report, and return the summary and the sections."""
    assert model.encoding is not None
    if data.rows is not None:
        model.note_learned(data.rows, list(board.rows))
    model.save(folder / "model.pt")
    kind = model.encoding.target.kind
    measure = MEASURES[kind]
    tasks = board.table(measure)
    summary = {
        "learner": text.learner_name(model.learner),
        "data": options.name,
        "continued": continued,
        "validation": data.validation,
        "keeps_rows": model.learner.keeps_rows,
        "kind": kind,
        "n_tasks": len(tasks),
        "n_tasks_in_model": len(model.learner.names),
        "n_rows": int(tasks["rows"].sum()),
        "n_rows_held_out": int(tasks["held_out"].sum()),
        "metric": measure.name,
        "higher_is_better": measure.higher_is_better,
        **board.summary(measure),
    }
    parts = [options.study()] if options.study else []
    budgeted = bool(options.max_tasks or options.max_rows)
    selected = budgeted and type(options.curriculum) not in (Given, Random)
    if section := guarantee(model.learner, scaled=model.columns.scale, selected=selected):
        parts.append(section)
    if "fine_tuning" in summary["baselines"] and summary["score"] is not None:
        parts.append(sections.forgetting_section(summary, tasks))
    if board.curve:
        curve = pd.DataFrame(board.curve, columns=["tasks", "rows", "score"])
        write_table(curve, folder / "curve.csv")
        parts.append(sections.curve_section(curve, text.metric_name(summary)))
    if board.bandits:
        write_table(bandits := pd.DataFrame(board.bandits), folder / "bandits.csv")
        parts.append(sections.bandit_section(bandits))
    if board.online is not None and data.rows is not None:
        labels = data.rows.index[board.online.index]
        names = ["file", "row"][-labels.nlevels :]
        write_table(board.online.set_axis(labels).reset_index(names=names), folder / "online.csv")
        parts.append(sections.online_section(board.online, model.encoding.target, summary))
    summary |= {section.key: section.figures for section in parts}
    write_table(tasks, folder / "tasks.csv")
    if board.matrix:
        write_table(board.matrix_table(), folder / "matrix.csv")
    names, shared = model.encoding.names, model.learner.components()
    if model.extractor or model.encoding.input:  # features with no names tell a reader nothing
        names, shared = [""] * model.learner.n_features, {}
    finish(folder, run_page(summary, tasks, shared, names, remarks, parts), summary)
    return summary, parts
