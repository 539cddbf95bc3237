"""Two ranks of one thread each against one, after start-up."""

import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist

from scripts.benchmarks.protocol import configured, print_table, seconds, spread
from torch_lifelong import Task
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.curricula import InfoMax
from torch_lifelong.data import synthetic
from torch_lifelong.extractors import ConvNet, Extraction
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.learners import ELLA, Deep, Hierarchical
from torch_lifelong.testing.fixtures import taught
from torch_lifelong.utils import distributed

TURNS = 3


def cases() -> dict[str, Callable[[], object]]:
    """Prepare each kind of work."""
    images = np.random.default_rng(0).integers(256, size=(2048, 32, 32, 3), dtype=np.uint8)
    frozen, extraction = Frozen(ConvNet()), Extraction(False, workers=0, device="cpu")
    tasks = synthetic.dictionary(n_tasks=30, n_features=20, n_components=4).tasks()
    few, many = (configured("learner=ewa_ll", f"learner.n_particles={n}") for n in (512, 8192))
    pictures = [Task(str(t), images[t::32], np.arange(64) % 8, "multiclass") for t in range(4)]
    pool = synthetic.dictionary(n_tasks=10_000, n_rows=30, n_features=28).tasks()
    ella, selector = taught(ELLA(10), pool[:20]), InfoMax(probe=None)
    selector.start(ella, pool)
    return {
        "extraction: `convnet`, 2,048 images": lambda: frozen.features(Inputs(images), extraction),
        "`ewa_ll`: 8,192 particles, 30 tasks": lambda: taught(many(), tasks),
        "`ewa_ll`: 512 particles, 30 tasks": lambda: taught(few(), tasks),
        "`infomax`: 10,000 candidates": lambda: selector.scores(ella, range(len(pool))),
        "`deep`: `convnet`, 4 tasks of 64 images": lambda: taught(Deep(ConvNet()), pictures),
        "`hierarchical`, which is only replicated": lambda: taught(Hierarchical(), tasks),
    }


def row(name: str, work: Callable[[], object]) -> list[str]:
    """Time the first rank alone and then both, in turns, after a turn to warm up."""
    times = [
        (distributed.rank_zero_call(lambda: seconds(work)), seconds(work)) for _ in range(1 + TURNS)
    ]
    one, two = np.array(times[1:]).T
    return [name, f"{np.median(one):.2f}", f"{np.median(two):.2f}", spread(one / two, 2)]


def as_rank(rank: int, folder: Path) -> None:
    """Measure, and on the first rank leave the rows in the folder."""
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
    prepared = cases()
    with distributed.together():
        rows = [row(*case) for case in prepared.items()]
    if rank == 0:
        (folder / "rows").write_text(json.dumps(rows))
    dist.destroy_process_group()


def main() -> None:
    """Print the table."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (Path(folder),), 2)
        rows = json.loads(Path(folder, "rows").read_text())
    print_table(["", "one rank, s", "two ranks, s", "times faster"], rows)
