"""A run for several targets: one run for each, in a folder of its own, and then one model."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch_lifelong.data.encode.roles import NoRowsError, NoTargetError
from torch_lifelong.errors import InputError
from torch_lifelong.model import Model, load
from torch_lifelong.model.persist import storage
from torch_lifelong.model.targets import Targets, warn_of_lacking
from torch_lifelong.runs.data import NothingNewError
from torch_lifelong.runs.folder import SUMMARY, Result, claimed, finish
from torch_lifelong.utils import distributed

# Runs one target's model in a folder, given whether to replace a run that is there.
RunOne = Callable[[Model, Path, bool], Result | None]


def run_each(
    model: Model, run: RunOne, folder: Path, record: dict[str, Any], overwrite: bool
) -> dict[str, Result]:
    """Run each target in turn, and save one model. Only the first rank has results.

    A target's own model is kept only until then, so that a stopped run can resume.
    """
    is_first, names = distributed.rank() == 0, model.targets.names
    folders = {name: folder / _folder_name(index, name) for index, name in enumerate(names, 1)}
    # Each target's own run compares the data with those of any earlier run.
    claim = (
        claimed(folder, record | {"fingerprint": names}, overwrite) if is_first else nullcontext()
    )
    with claim:
        is_finished = distributed.rank_zero_call((folder / SUMMARY).exists)
        results = _run_all(model, run, folders, overwrite, is_finished)
        if is_first and not is_finished:
            pipelines = [
                load(folders[name], trust=True).pipeline if name in results else pipeline
                for name, pipeline in zip(names, model.targets, strict=True)
            ]
            model.targets = Targets(tuple(pipelines))
            model.save(folder / storage.FILE_NAME, overwrite=True)
            summaries = {name: result.summary for name, result in results.items()}
            finish(folder, _index(results), {"targets": summaries})
        for file in (own / storage.FILE_NAME for own in folders.values() if is_first):
            for leftover in (file, *storage.stores(file, "*")):
                leftover.unlink(missing_ok=True)
    return results


def _run_all(
    model: Model, run: RunOne, folders: dict[str, Path], overwrite: bool, is_finished: bool
) -> dict[str, Result]:
    """Run the targets. In a model that goes on, one that has no new rows stays as it is."""
    is_continued, results = model.targets.n_updates > 0, {}
    idle: dict[str, InputError] = {}
    for name, folder in folders.items():
        is_spent = (folder / SUMMARY).exists() and not (folder / storage.FILE_NAME).exists()
        try:
            result = run(
                model.for_target(name), folder, overwrite or (is_spent and not is_finished)
            )
        except (NoRowsError, NoTargetError) as error:
            if not is_continued:
                raise
            idle[name] = error
        except NothingNewError as error:
            if not error.rest:  # Otherwise rows have been learned, though none could be scored.
                idle[name] = error
        else:
            if result:
                results[name] = result
                print(f"\n{result}\n")
    repeated = [error for error in idle.values() if isinstance(error, NothingNewError)]
    if len(idle) == len(folders) and not (repeated and model.targets.first.columns.key):
        raise [*repeated, *idle.values()][0]
    warn_of_lacking(name for name, error in idle.items() if error not in repeated)
    return results


def _folder_name(number: int, target: str) -> str:
    """Name a target's folder. The number keeps apart names that a file system would confuse."""
    return f"{number}-" + re.sub(r"[^\w-]+", "_", target)[:50]


def _index(results: dict[str, Result]) -> str:
    """Return a page with each target's figures, and a link to its report."""
    sections = (
        f'<h2><a href="{quote(result.folder.name)}/report.html">{escape(name)}</a></h2>'
        f"<pre>{escape(result.text)}</pre>"
        for name, result in results.items()
    )
    return f'<!doctype html><meta charset="utf-8"><title>Targets</title>{"".join(sections)}\n'
