"""Small streams of wide tasks whose structure is known, and their errors."""

import numpy as np
import torch

from torch_lifelong import Task

WIDTH = 210
N_SCORED = 30  # rows at the end of each task


def classes(seed=0, n_tasks=40, shots=2, pool=12, loud=0, named=False):
    """Three classes a task, from a pool. ``loud`` directions of noise are common to all tasks."""
    random, tasks = np.random.default_rng(seed), []
    centres, nuisance = 0.3 * random.normal(size=(pool, WIDTH)), random.normal(size=(loud, WIDTH))
    y = np.arange(3 * shots + N_SCORED) % 3
    for number in range(n_tasks):
        chosen = random.choice(pool, 3, replace=False)
        x = centres[chosen][y] + random.normal(size=(len(y), WIDTH))
        x += 0.7 * random.normal(size=(len(y), loud)) @ nuisance
        tasks.append(Task(str(number), x, chosen[y] if named else y, "multiclass"))
    return tasks


def groups(seed=0, n_tasks=60, n_rows=20, n_groups=2, kind="regression"):
    """Each group of tasks has its own slopes, on the ten factors that make up the features."""
    random, tasks = np.random.default_rng(seed), []
    loadings, slopes = random.normal(size=(10, WIDTH)), random.normal(size=(n_groups, 10)) / 3
    for number in range(n_tasks):
        factors = random.normal(size=(n_rows + N_SCORED, 10))
        x = factors @ loadings + 2 * random.normal(size=(len(factors), WIDTH))
        y = factors @ slopes[number % n_groups] + 0.5 * random.normal(size=len(x))
        labels = (y > 0).astype(int)
        tasks.append(Task(str(number), x, y if kind == "regression" else labels, kind))
    return tasks


def taught(learner, tasks):
    learner.learn_many(task[:-N_SCORED] for task in tasks)
    return learner


def error(learner, tasks):
    """Return the RMSE, or the share of wrong labels."""
    losses = []
    for task in (task[-N_SCORED:] for task in tasks):
        values = learner.predict(task.name, task.x)
        if task.kind != "regression":
            values = values.argmax(1) if task.kind == "multiclass" else values > 0.5
        losses.append((values - task.y).square() if task.kind == "regression" else values != task.y)
    mean = float(torch.cat(losses).double().mean())
    return mean**0.5 if tasks[0].kind == "regression" else mean
