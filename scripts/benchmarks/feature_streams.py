"""Streams of small tasks on frozen features, and the ridge regression that sharing must beat."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_lifelong import Task
from torch_lifelong.data.datasets import data_folder
from torch_lifelong.learners import Learner

PENALTIES = (0.01, 0.1, 0.3, 1, 3, 30)


class Stream(NamedTuple):
    """Each task's rows to learn, and its rows to score."""

    train: list[Task]
    test: list[Task]

    def error(self, predictions: Iterable[Any]) -> float:
        """Return the share of wrong labels, or the RMSE, over the rows of all tasks."""
        losses = []
        for task, given in zip(self.test, predictions, strict=True):
            values = torch.as_tensor(given)
            if task.kind == "regression":
                losses.append((values - task.y).square())
            else:
                labels = values > 0.5 if task.kind == "binary" else values.argmax(1)
                losses.append((labels != task.y).double())
        mean = float(torch.cat(losses).mean())
        return mean**0.5 if self.test[0].kind == "regression" else mean

    def error_of(self, learner: Learner[Any]) -> float:
        """Teach a learner one task after another, and return its error at the end."""
        for task in self.train:
            learner.learn(task)
        learner.consolidate()
        return self.error(learner.predict(task.name, task.x) for task in self.test)

    def scrambled(self, seed: int) -> "Stream":
        """Give each task its own order and signs of the centred columns, so that none is shared."""
        random, stream = np.random.default_rng(seed), Stream([], [])
        centre = torch.cat([task.x for task in self.train]).mean(0)
        for pair in zip(*self, strict=True):
            order = random.permutation(len(centre))
            signs = centre.new_tensor(random.choice([-1, 1], len(centre)))
            for tasks, task in zip(stream, pair, strict=True):
                tasks.append(task.replace(x=(task.x - centre)[:, order] * signs))
        return stream

    def ridge_error(self, widths: Sequence[int] | None = None) -> float:
        """Return the error of a ridge regression for each task, at its best penalty on test rows.

        Rows are centred on the mean of all training rows and scaled to unit length. If the
        columns are from several networks, whose ``widths`` are given, each is scaled by itself.
        """
        centre = torch.cat([task.x for task in self.train]).double().mean(0)

        def scaled(x: torch.Tensor) -> torch.Tensor:
            parts = (x - centre).split(list(widths or [len(centre)]), 1)
            return torch.cat([part / part.norm(dim=1, keepdim=True) for part in parts], 1)

        predictions: dict[float, list[torch.Tensor]] = {penalty: [] for penalty in PENALTIES}
        for train, test in zip(self.train, self.test, strict=True):
            x, y = scaled(train.x), train.targets().double()
            mean_x, mean_y = x.mean(0), y.mean(0)
            gram, cross = (x - mean_x) @ (x - mean_x).T, (scaled(test.x) - mean_x) @ (x - mean_x).T
            for penalty, made in predictions.items():
                weights = torch.linalg.solve(gram + penalty * torch.eye(len(x)), y - mean_y)
                scores = cross @ weights + mean_y
                made.append(scores if train.kind == "multiclass" else scores[:, 0])
        return min(map(self.error, predictions.values()))


class Classes(NamedTuple):
    """Features ``(classes, rows, d)``. A class's first half may be learned; the rest is scored."""

    train: np.ndarray
    test: np.ndarray

    @classmethod
    def read(cls, *files: Path) -> "Classes":
        """Read ``x`` and ``label``. The features in several files are put side by side."""
        x = np.hstack([np.load(file)["x"] for file in files]).astype(np.float32)
        labels = np.load(files[0])["label"]
        grouped = x[np.argsort(labels, kind="stable")].reshape(len(set(labels)), -1, x.shape[1])
        return cls(*np.split(grouped, [grouped.shape[1] // 2], axis=1))

    def fresh(self, seed: int, ways: int = 10, shots: int = 3) -> Stream:
        """Deal the classes into tasks, so that each class occurs once."""
        random = np.random.default_rng(seed)
        order = random.permutation(len(self.train))
        return self._episodes(order[: len(order) // ways * ways].reshape(-1, ways), shots, random)

    def recurring(self, seed: int, ways: int = 5, shots: int = 2, n_tasks: int = 200) -> Stream:
        """Let each task draw its classes from the one pool, and name them in its own way."""
        random = np.random.default_rng(seed)
        drawn = [random.choice(len(self.train), ways, replace=False) for _ in range(n_tasks)]
        return self._episodes(drawn, shots, random)

    def tastes(
        self, seed: int, n_groups: int = 4, n_rows: int = 20, n_tasks: int = 200, n_scored: int = 50
    ) -> Stream:
        """Let each group like half of the classes. A task follows its group but for a tenth."""
        random, n_classes = np.random.default_rng(seed), len(self.train)
        groups, stream = random.random((n_groups, n_classes)).argsort(1) % 2, Stream([], [])
        for number in range(n_tasks):
            likes = groups[number % n_groups] ^ (random.random(n_classes) < 0.1)
            for tasks, x, size in zip(stream, self, (n_rows, n_scored), strict=True):
                classes = random.integers(n_classes, size=size)
                rows = x[classes, random.integers(x.shape[1], size=size)]
                tasks.append(Task(str(number), rows, likes[classes], "binary", (0, 1)))
        return stream

    def _episodes(self, drawn: Iterable[Any], shots: int, random: np.random.Generator) -> Stream:
        stream = Stream([], [])
        for number, classes in enumerate(drawn):
            learned = np.stack([random.permutation(self.train[c])[:shots] for c in classes])
            for tasks, x in zip(stream, (learned, self.test[classes]), strict=True):
                labels = np.repeat(np.arange(len(classes)), x.shape[1])
                tasks.append(Task(str(number), np.concatenate(x), labels, "multiclass"))
        return stream


def movies(file: Path, seed: int, n_tasks: int = 300, n_rows: int = 20) -> Stream:
    """Draw users, and split each one's ratings into those to learn and those to score."""
    data, random, stream = dict(np.load(file)), np.random.default_rng(seed), Stream([], [])
    x = data["x"].astype(np.float32)
    for user in random.permutation(np.unique(data["user"]))[:n_tasks]:
        ratings = random.permutation(np.flatnonzero(data["user"] == user))
        for tasks, at in zip(stream, np.split(ratings, [n_rows]), strict=True):
            tasks.append(Task(str(user), x[data["row"][at]], data["rating"][at]))
    return stream


def features_folder() -> Path:
    """Return the folder of the feature files."""
    return data_folder(None) / "features"


def streams() -> dict[str, Callable[[int], Stream]]:
    """Return the eight streams by name, each as a function of a seed."""
    folder = features_folder()
    cifar, omniglot, clinc = (
        Classes.read(folder / f"{name}.npz") for name in ("cifar100", "omniglot", "clinc150")
    )
    return {
        "CIFAR-100, fresh": cifar.fresh,
        "Omniglot, fresh": omniglot.fresh,
        "CLINC150, fresh": clinc.fresh,
        "CIFAR-100, recurring": cifar.recurring,
        "CLINC150, recurring": lambda seed: clinc.recurring(seed, shots=1),
        "CIFAR-100, tastes": cifar.tastes,
        "CLINC150, tastes": clinc.tastes,
        "MovieLens": lambda seed: movies(folder / "movies.npz", seed),
    }
