"""How fast the error falls with the number of tasks, T, and with the rows of each, n."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import LogLocator

from torch_lifelong.core.task import Task
from torch_lifelong.data import synthetic
from torch_lifelong.errors import require, require_count
from torch_lifelong.learners import ELLA, EWALL, Hierarchical, Isolated, Learner
from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.representations import Dictionary

THEORY = {"row_noise": {"T": -0.5, "n": -0.5}, "task_noise": {"T": -0.5, "n": 0.0}}
LEARNERS: dict[str, Callable[[], Learner[Any]]] = {
    "hierarchical": Hierarchical,
    "isolated": Isolated,
    "ella": partial(ELLA, 2),
    "ewa_ll": lambda: EWALL(Dictionary(2), standardize=True),
}
N_NEW_TASKS = 20


def toy_errors(model: str, counts: Sequence[int], n_rows: int, *key: int) -> list[float]:
    """Return the squared error of the learned shared mean after each number of tasks.

    A row has a shared coordinate and one of its task's own. The second tells nothing of the
    first, so only the first is learned, as a task with no features.
    """
    random = np.random.default_rng(key)
    truth, learner, errors = random.normal(), Hierarchical(), []
    for turn in range(1, counts[-1] + 1):
        noise = random.normal(size=n_rows if model == "row_noise" else 1)
        learner.learn(Task(str(turn), np.empty((n_rows, 0)), np.full(n_rows, truth) + noise))
        if turn in counts:
            errors.append(float(learner.predict(None, np.empty((1, 0))) - truth) ** 2)
    return errors


def dictionary_errors(name: str, counts: Sequence[int], n_rows: int, *key: int) -> list[Any]:
    """Return the squared error of new tasks' slopes, and the part of it off the true dictionary."""
    seed = int(np.random.default_rng(key).integers(2**31))
    stream = synthetic.dictionary(n_tasks=counts[-1] + N_NEW_TASKS, n_rows=n_rows, seed=seed)
    tasks, width = stream.tasks(), len(stream.atoms)
    old, new = tasks[:-N_NEW_TASKS], tasks[-N_NEW_TASKS:]
    truth = stream.codes[-N_NEW_TASKS:] @ stream.atoms.T
    outside = np.eye(width) - stream.atoms @ np.linalg.pinv(stream.atoms)
    probes, learner, errors = np.eye(width + 1, width, -1), LEARNERS[name](), []
    for turn, task in enumerate(old, 1):
        learner.learn(task)
        if turn in counts:
            scores = torch.stack([learner.solve(unseen).predict(probes) for unseen in new])
            gaps = (scores[:, 1:] - scores[:, :1]).numpy() - truth
            errors.append([(part**2).sum(1).mean() for part in (gaps, gaps @ outside)])
    return errors


def slopes(errors: np.ndarray, counts: Sequence[int], sizes: Sequence[int]) -> dict[str, float]:
    """Fit ``log error = a + b log T + c log n`` to errors ``(sizes, counts)``."""
    tasks, rows = (np.log(grid).ravel() for grid in np.meshgrid(counts, sizes))
    design = np.stack([np.ones_like(tasks), tasks, rows], 1)
    _, by_tasks, by_rows = np.linalg.lstsq(design, np.log(errors).ravel())[0]
    return {"T": float(by_tasks), "n": float(by_rows)}


def rates(
    tasks: Sequence[int], rows: Sequence[int], toy_repeats: int, repeats: int, seed: int
) -> Section:
    """Measure root mean squared errors on a grid of ``tasks`` and ``rows``, and their slopes."""
    for name, values in (("tasks", tasks), ("rows", rows)):
        rising = len(values) > 1 and list(values) == sorted(set(values)) and values[0] > 0
        require(rising, name, values, "two or more rising counts")
    require_count("toy_repeats", toy_repeats)
    require_count("repeats", repeats)

    def error_grid(measure: Callable[..., Any], name: str, count: int) -> np.ndarray:
        runs = [[measure(name, tasks, n, seed, n, run) for run in range(count)] for n in rows]
        return np.sqrt(np.mean(runs, 1))

    toys = {model: error_grid(toy_errors, model, toy_repeats) for model in THEORY}
    learners = {name: error_grid(dictionary_errors, name, repeats) for name in LEARNERS}
    whole, off = ({name: grid[..., part] for name, grid in learners.items()} for part in (0, 1))
    fit = partial(slopes, counts=tasks, sizes=rows)
    figures: dict[str, Any] = {model: fit(errors) for model, errors in toys.items()}
    figures["dictionary"] = {name: fit(errors) for name, errors in whole.items()}
    figures["off_dictionary"] = {name: fit(errors) for name, errors in off.items()}

    table = [["slope of the log error", "in log T", "in log n"]]
    for model, theory in THEORY.items():
        table += [_row(model, figures[model]), _row(f"{model}, in theory", theory)]
    for part in ("dictionary", "off_dictionary"):
        table += [_row(f"{part}: {name}", slope) for name, slope in figures[part].items()]
    lines = [
        "The toy models' error is that of the shared mean, whose noise is fresh in every row "
        "(row_noise) or drawn once for a task (task_noise).",
        "On the dictionary stream it is that of a new task's slopes. More tasks can remove only "
        "the part that lies off the true dictionary.",
    ]
    labels = {"the shared mean": toys, "the slopes": whole, "the slopes, off the dictionary": off}
    drawings = [_plot(errors, tasks, rows, f"error of {label}") for label, errors in labels.items()]
    return Section("slopes", "Rates", figures, lines, table, drawings)


def _row(name: str, slope: Mapping[str, float]) -> list[str]:
    return [name, *(f"{round(slope[key], 2) + 0.0:.2f}" for key in "Tn")]


def _plot(
    errors: Mapping[str, np.ndarray], counts: Sequence[int], sizes: Sequence[int], label: str
) -> str:
    """Draw the error against T and against n, each as a geometric mean over the other."""
    with plots.drawing(columns=2) as left:
        right = left.figure.add_subplot(1, 2, 2, sharey=left)
        panels = [(left, counts, "tasks, T"), (right, sizes, "rows, n")]
        for other, (axes, values, title) in enumerate(panels):
            for name, grid in errors.items():
                axes.loglog(values, np.exp(np.log(grid).mean(other)), marker="o", label=name)
            axes.set_xticks(values, map(str, values))
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            axes.set(xlabel=title)
        left.figure.legend(*left.get_legend_handles_labels(), loc="outside upper left", ncols=4)
        return plots.svg(left, ylabel=label)
