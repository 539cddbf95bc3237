"""Avalanche's side of the peers benchmark. It runs in an environment of its own.

The file named on the command line holds the tasks, and is replaced by each strategy's predictions
and seconds.
"""

import pickle
import sys
import time
import warnings
from pathlib import Path

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training import EWC, Naive, Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.utils.data import TensorDataset

HIDDEN, EPOCHS, BATCH, RATE = 64, 5, 32, 0.1
STRATEGIES = {
    "Naive": (Naive, {}),
    "EWC": (EWC, {"ewc_lambda": 1.0}),
    "Replay": (Replay, {"mem_size": 500}),
}


class Network(MultiTaskModule):
    """One shared hidden layer, and a head for each task."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU())
        self.heads = MultiHeadClassifier(HIDDEN, masking=False)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        """Return the logits."""
        return self.heads.forward_single_task(self.body(x), task_label)


def main(file: Path) -> None:
    """Train each strategy on the stream."""
    warnings.simplefilter("ignore")
    trains, tests = pickle.loads(file.read_bytes())
    datasets = []
    for x, y in trains:
        rows = TensorDataset(torch.tensor(x).float(), torch.tensor(y))
        rows.targets = y.tolist()
        datasets.append(rows)
    stream = nc_benchmark(
        datasets,
        datasets,
        len(datasets),
        task_labels=True,
        shuffle=False,
        one_dataset_per_exp=True,
        class_ids_from_zero_in_each_exp=True,
    ).train_stream
    results = {}
    for name, (kind, options) in STRATEGIES.items():
        torch.manual_seed(0)
        network = Network(trains[0][0].shape[1])
        strategy = kind(
            model=network,
            optimizer=torch.optim.SGD(network.parameters(), RATE),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=BATCH,
            train_epochs=EPOCHS,
            evaluator=EvaluationPlugin(loggers=[]),
            **options,
        )
        start = time.perf_counter()
        for experience in stream:
            strategy.train(experience)
        elapsed = time.perf_counter() - start
        with torch.no_grad():
            logits = [network(torch.tensor(x).float(), t) for t, (x, _) in enumerate(tests)]
        results[name] = ([each.softmax(1)[:, 1].numpy() for each in logits], elapsed)
    file.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
