"""The online gradient head, against a per-row NumPy loop and against River."""

from collections.abc import Callable

import numpy as np
import torch

from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong.data.synthetic import Stream, dictionary
from torch_lifelong.heads import OnlineGradient
from torch_lifelong.learners.ewa.history import History, Past

REPEATS = 50


def numpy_replay(stream: Stream) -> float:
    """Return the summed mean loss under the true dictionary, a row at a time."""
    total = 0.0
    for x, y in zip(stream.x, stream.y, strict=True):
        weights = np.zeros(stream.atoms.shape[1])
        for z, target in zip(x @ stream.atoms, y, strict=True):
            error = weights @ z - target
            total += error * error / len(y)
            weights -= 0.2 * error * z
    return total


def row(
    title: str,
    n_rows: int,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    calls: int = 1,
) -> list[str]:
    """Time both in turns. One call of ours does the work of ``calls`` of theirs."""
    ours()
    pairs = [
        (seconds(lambda: [ours() for _ in range(REPEATS)]) / REPEATS, calls * seconds(theirs))
        for _ in range(9)
    ]
    fast, slow = np.array(pairs).T
    rates = (f"{n_rows / np.median(times):,.0f}" for times in (fast, slow))
    return [title, *rates, spread(slow / fast, 0)]


def against_numpy(count: int) -> list[str]:
    """Replay 150 tasks of 100 rows under some dictionaries, from the inputs to the losses."""
    stream, head = dictionary(), OnlineGradient(0.1)
    pasts = [
        Past(torch.cat([t.x, t.y[:, None]], 1), t.y.new_tensor(len(t))) for t in stream.tasks()
    ]
    history, atoms = History(pasts), torch.from_numpy(stream.atoms)[None]
    assert np.isclose(history.replay(head, atoms)[0].sum(), numpy_replay(stream))
    atoms = atoms.repeat(count, 1, 1)
    return row(
        f"replay under {count} at once, against NumPy",
        15_000 * count,
        lambda: history.replay(head, atoms),
        lambda: numpy_replay(stream),
        count,
    )


def against_river() -> list[str]:
    """Predict and learn one stream of 28 features. River's rows are made into dicts beforehand."""
    from river import linear_model, optim

    task, head = (
        dictionary(n_tasks=1, n_rows=10_000, n_features=28).tasks()[0],
        OnlineGradient(0.01),
    )
    rows = [(dict(enumerate(x)), y) for x, y in zip(task.x.tolist(), task.y.tolist(), strict=True)]

    def river() -> list[float]:
        model, predictions = linear_model.LinearRegression(optim.SGD(0.01), intercept_lr=0), []
        for x, y in rows:
            predictions.append(model.predict_one(x))
            model.learn_one(x, y)
        return predictions

    assert np.allclose(head.run(task.x, task.y).predictions, river())
    return row("one stream, against River", len(task), lambda: head.run(task.x, task.y), river)


def main() -> None:
    """Print the table."""
    header = ["", "our rows/s", "their rows/s", "times faster"]
    print_table(header, [against_numpy(64), against_numpy(1), against_river()])
