"""A GPU against one thread of the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from scripts.benchmarks.protocol import configured, print_table, seconds, spread
from torch_lifelong import Task
from torch_lifelong.core.batch import TaskBatch
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.data import synthetic
from torch_lifelong.extractors import ConvNet, Extraction
from torch_lifelong.extractors.frozen import Frozen
from torch_lifelong.testing.fixtures import related_tasks, taught

# The overrides, and the number of features of 40 tasks of 100 rows.
STREAMS = [
    ("learner=auto", 28),
    ("learner=hierarchical", 28),
    ("learner=hierarchical", 2048),
    ("learner=ella", 28),
    ("learner=ella learner.n_components=16", 384),
    ("learner=go_mtl", 128),
    ("learner=ewa_ll learner.n_particles=1024", 20),
    ("learner=ewa_ll learner.n_particles=1024 head=gradient head.step=0.01", 20),
]


def row(name: str, work: Callable[[str], object]) -> list[str]:
    """Time both in turns, after a turn to warm up."""

    def on_gpu() -> None:
        work("cuda")
        torch.cuda.synchronize()

    cpu, gpu = np.array([(seconds(work, "cpu"), seconds(on_gpu)) for _ in range(4)][1:]).T
    return [name, f"{np.median(cpu):.2f}", f"{np.median(gpu):.2f}", spread(cpu / gpu, 2)]


def learn(overrides: str, tasks: list[Task], device: str) -> None:
    """Learn a stream on a device."""
    taught(configured(*overrides.split())().to(device), tasks)


def batched(name: str, tasks: TaskBatch, device: str) -> None:
    """Learn tasks in batches on a device, and predict their rows."""
    learner = configured(f"learner={name}")().to(device)
    learner.learn_many(tasks)
    learner.batch_predictor(tasks.names)(tasks.x.to(device), tasks.sizes)


def cases() -> dict[str, Callable[[str], object]]:
    """Prepare each kind of work."""
    images = np.random.default_rng(0).integers(256, size=(2048, 32, 32, 3), dtype=np.uint8)
    pictures = [Task(str(t), images[t::32], np.arange(64) % 8, "multiclass") for t in range(4)]
    found: dict[str, Callable[[str], object]] = {
        "extraction: `convnet`": lambda device: Frozen(ConvNet()).features(
            Inputs(images), Extraction(False, 256, device=device)
        ),
        "`deep`: `convnet`": partial(learn, "learner=deep extractor=convnet", pictures),
    }
    for overrides, width in STREAMS:
        tasks = synthetic.dictionary(n_tasks=40, n_features=width, n_components=4).tasks()
        found[f"`{overrides}`, {width} features"] = partial(learn, overrides, tasks)
    for kind in ("regression", "binary"):
        many = TaskBatch.of(related_tasks(kind, 10_000, 100))
        for name in ("hierarchical", "ella", "isolated"):
            found[f"`{name}` in batches, 10,000 {kind} tasks"] = partial(batched, name, many)
    return found


def main() -> None:
    """Print the table."""
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was measured.\n")
        return
    header = [torch.cuda.get_device_name(), "CPU, s", "GPU, s", "times faster"]
    print_table(header, (row(*case) for case in cases().items()))
