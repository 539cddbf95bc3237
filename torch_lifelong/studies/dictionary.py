"""The simulation of Alquier, Mai and Pontil (2017), with our default sampler beside theirs."""

from functools import partial

import numpy as np
import torch

from torch_lifelong.data.synthetic import Stream
from torch_lifelong.heads import Head, OnlineGradient
from torch_lifelong.learners import EWALL
from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.report.text import number
from torch_lifelong.representations import Dictionary

# The paper states neither the rate nor the width of a step. These redraw its figures.
PAPER_RATE, PAPER_WIDTH = 100.0, 0.1
FIRST_TASKS = 15


def row_losses(stream: Stream, head: Head, seed: int, chains: bool = True) -> dict[str, np.ndarray]:
    """Return each method's squared error ``(tasks, n)`` on every row, before it saw the label."""
    dictionary = Dictionary(stream.atoms.shape[1])
    learners = {"default": EWALL(dictionary, head, seed=seed)}
    chain = partial(EWALL, sampler="chain", rate=PAPER_RATE, width=PAPER_WIDTH, seed=seed)
    for steps in (1, 10) if chains else ():
        learners[f"chain, N = {steps}"] = chain(dictionary, head, steps=steps)
    predictions = {
        name: torch.stack([learner.learn(task).online_predictions for task in stream.tasks()])
        for name, learner in learners.items()
    }
    predictions["oracle"] = head.run(stream.x @ stream.atoms, stream.y).predictions
    predictions["each task alone"] = head.run(stream.x, stream.y).predictions
    return {name: (values.numpy() - stream.y) ** 2 for name, values in predictions.items()}


def paper_figures(stream: Stream, step: float, seed: int) -> Section:
    """Draw the summed loss over the first tasks, and over all of them."""
    losses = row_losses(stream, OnlineGradient(step), seed)
    totals = {name: float(values.sum()) for name, values in losses.items()}
    drawings = []
    for count in (FIRST_TASKS, len(stream.y)):
        with plots.drawing() as axes:
            for name, values in losses.items():
                summed = values[:count].cumsum()
                axes.plot(np.arange(1, len(summed) + 1) / values.shape[1], summed, label=name)
            drawings.append(plots.svg(axes, xlabel="tasks", ylabel="summed squared loss"))
    table = [["", "summed loss", "over the oracle's"]]
    for name, total in totals.items():
        table.append([name, number(total), number(total / totals["oracle"])])
    line = "All use the online gradient head. The oracle is given the true dictionary."
    return Section("summed_loss", "The paper's simulation", totals, [line], table, drawings)
