"""One seed of a comparison. Each function is a job that can run in a process of its own."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_lifelong.cli.config import create
from torch_lifelong.cli.data import open_model
from torch_lifelong.cli.stream import read_stream
from torch_lifelong.curricula.stream import TaskStream
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Learner
from torch_lifelong.metrics.curve import Evaluation, curve_steps, defined_mean
from torch_lifelong.metrics.scores import present_score
from torch_lifelong.runs.data import Splits

# The configs of all the entries under one seed, by entry.
Configs = dict[str, dict[str, Any]]


class Outcome(NamedTuple):
    """What one learner did under one seed."""

    score: float
    seconds: float
    n_bytes: int


class Trace(NamedTuple):
    """One order's transfer curve under one seed."""

    steps: list[int]
    rows: list[int]
    scores: list[float]  # of all the evaluation tasks
    target_scores: list[float]
    warm_up: int


def opened(configs: Configs) -> Iterator[tuple[str, dict[str, Any], Learner[Any], Splits]]:
    """Yield each entry with a fresh learner and its data, which entries share if they can."""
    shared = None
    for name, config in configs.items():
        model = open_model(config)
        apart = model.takes_raw_inputs or not model.learner.needs_names
        data = (not apart and shared) or read_stream(model, config["data"], config["seed"])
        if not data.test:
            raise InputError("A comparison needs held-out rows: raise data.test_fraction.")
        shared = shared if apart else data
        yield name, config, model.learner, data


def try_learners(configs: Configs) -> dict[str, Outcome]:
    """Run each learner over the same split, in the order of its curriculum."""
    outcomes = {}
    with _quietly():
        for name, config, learner, data in opened(configs):
            start = time.perf_counter()
            curriculum = create("curriculum", config["curriculum"])
            for _ in TaskStream(learner, data.train).start(curriculum):
                pass
            learner.consolidate()
            seconds = time.perf_counter() - start
            scores = [present_score(learner, test) for test in data.test if test.name in learner]
            size = sum(value.nbytes for value in learner.state_dict().values())
            outcomes[name] = Outcome(defined_mean(scores), seconds, size)
    return outcomes


def try_curricula(configs: Configs) -> dict[str, Trace]:
    """Learn the same pool in each curriculum's order, and score the same evaluation tasks."""
    traces = {}
    with _quietly():
        for name, config, learner, data in opened(configs):
            # A probe is a task's first rows, which in a file need not be typical.
            random = np.random.default_rng([config["seed"], 7])
            pool = [task[random.permutation(len(task))] for task in data.train]
            judged = [task[random.permutation(len(task))] for task in data.evaluation]
            steps, n_targets = curve_steps(len(pool)), config["n_targets"]
            evaluation = Evaluation(learner, judged, data.test)
            targets = [train for train, _ in evaluation.pairs[:n_targets]]
            extra = (
                {"targets": [task.name for task in targets]}
                if "targets" in config["curriculum"]
                else {}
            )
            curriculum = create("curriculum", config["curriculum"], **extra)
            if extra:
                curriculum.targets = targets
            rows, scores = [], []
            for count, n_rows in enumerate(TaskStream(learner, pool).start(curriculum), 1):
                if count == len(pool):
                    learner.consolidate()
                if count in steps:
                    rows.append(n_rows)
                    scores.append(evaluation.scores())
            general = [defined_mean(each) for each in scores]
            targeted = [defined_mean(each[:n_targets]) for each in scores]
            traces[name] = Trace(steps, rows, general, targeted, curriculum.warm_up)
    return traces


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep to one thread, and to the warnings that the command has already shown."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            yield
    finally:
        torch.set_num_threads(threads)
