"""Regret per round in the last quarter of a stream, and EXP3's against its bound."""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import Tensor, nn

from scripts.benchmarks.protocol import print_table, spread
from torch_lifelong import Task
from torch_lifelong.core.bandit import Bandit, mixed
from torch_lifelong.data import synthetic
from torch_lifelong.learners import EXP3, Hierarchical
from torch_lifelong.metrics import certify

SEEDS = range(5)
N_MEMBERS, N_TASKS = 4, 2000


def digits(seed: int) -> list[Task]:
    """Deal scikit-learn's digits, on 15 principal components, into 44 tasks."""
    x, y = load_digits(return_X_y=True)
    x, rows = (
        PCA(15, random_state=0).fit_transform(x),
        np.random.default_rng(seed).permutation(y.size),
    )
    parts = enumerate(rows[: 44 * 40].reshape(44, 40))
    return [Task(str(t), x[part], y[part], "multiclass", range(10)) for t, part in parts]


def bandit_row(name: str, stream: Callable[[int], list[Task]], share: float) -> list[str]:
    """Play each seed's stream, and its last quarter again with a fresh learner for each task."""
    means = []
    for seed in SEEDS:
        learner, tasks, late = Hierarchical(), mixed(stream(seed), share, 5, seed), []
        for turn, task in enumerate(tasks):
            if not isinstance(task, Bandit):
                learner.learn(task)
                continue
            solution, regrets = learner.play(task, seed)
            learner.update(solution)
            if turn >= len(tasks) * 3 // 4:
                late.append((regrets.mean(), Hierarchical().play(task, seed)[1].mean()))
        means.append(np.mean(late, 0))
    ours, afresh = np.array(means).T
    return [name, f"{ours.mean():.3f}", f"{afresh.mean():.3f}", spread(ours / afresh, 2)]


class Column(nn.Module):
    """Shows one column, which holds the member's loss."""

    def __init__(self, place: int) -> None:
        super().__init__()
        self.place = place

    def forward(self, x: Tensor) -> Tensor:
        """Pick it."""
        return x[:, self.place]


def exp3_row(name: str, adversary: Callable[[int, np.ndarray], np.ndarray]) -> list[str]:
    """Let an adversary set each round's losses from the round's number and the weights."""
    regrets = []
    for seed in SEEDS:
        members = [Column(place) for place in range(N_MEMBERS)]
        learner, totals = EXP3(members, lambda task: task.x.item(), seed=seed), np.zeros(N_MEMBERS)
        for turn in range(N_TASKS):
            totals += (losses := adversary(turn, learner.weights().numpy()))
            learner.learn(Task(str(turn), losses[None], [0]))
        certificate = certify(learner)
        regrets.append(certificate.online_loss - totals.min() / N_TASKS)
    return [name, spread(regrets, 3), f"{certificate.bound:.3f}"]


def main() -> None:
    """Print the tables."""
    streams = [
        (
            "`data=bandit`: 80 tasks of 40 rounds",
            lambda seed: synthetic.related(seed=seed).tasks(),
            1,
        ),
        ("digits: 44 tasks of 40 rounds, 10 arms", digits, 1),
        ("digits, every other task supervised", digits, 0.5),
    ]
    print_table(["", "learned prior", "afresh", "ratio"], (bandit_row(*each) for each in streams))
    losing = 1 - np.eye(N_MEMBERS)
    adversaries = {
        "one good member": lambda turn, weights: losing[0],
        "the leader turns bad after a fifth": lambda turn, weights: losing[int(turn > N_TASKS / 5)],
        "only the least likely member is spared": lambda turn, weights: losing[weights.argmin()],
    }
    print_table(["EXP3", "mean regret", "bound"], (exp3_row(*each) for each in adversaries.items()))
