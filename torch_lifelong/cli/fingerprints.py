"""Hashes by which a run is known again."""

import hashlib

from torch_lifelong.extractors.identity import tensors_hash
from torch_lifelong.model import Model
from torch_lifelong.runs.data import Splits


def fingerprint(prepared: Splits, model: Model) -> str:
    """Hash what a run starts from: the tasks, and the model before it learns them."""
    digest = hashlib.sha256()
    for task in (*prepared.train, *prepared.test, *prepared.evaluation):
        digest.update(repr((task.name, task.classes)).encode())
        x = b"".join(task.x.digests()) if task.is_raw else task.x.numpy().tobytes()
        digest.update(x + task.y.numpy().tobytes())
    digest.update(tensors_hash(model.learner.state_dict().values()).encode())
    return digest.hexdigest()


def split_fingerprint(prepared: Splits) -> str:
    """Hash the held-out targets, by which runs are known to be comparable."""
    digest = hashlib.sha256()
    for task in sorted(prepared.test, key=lambda task: task.name):
        digest.update(repr(task.name).encode() + task.y.numpy().tobytes())
    return digest.hexdigest()
