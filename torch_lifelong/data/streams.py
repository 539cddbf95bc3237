"""The usual continual-learning benchmarks of images and texts, with their official test rows.

Each is a table of ``x``, ``y`` and ``split``. ``docs/continual.md`` credits them.
"""

import gzip
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.data.datasets import File, data_folder, fetch
from torch_lifelong.data.table import with_source
from torch_lifelong.errors import InputError, require_count

_IDX = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")


def _idx(base: str, *hashes: str) -> list[File]:
    return [File(f"{name}-ubyte.gz", sha, base) for name, sha in zip(_IDX, hashes, strict=True)]


MNIST = _idx(
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
FASHION_MNIST = _idx(
    "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
CIFAR100 = File(
    "cifar-100-binary.tar.gz",
    "md5:03b5dce01913d631647c71ecec9e9cb8",
    "https://www.cs.toronto.edu/~kriz/",
)
_CIFAR100_FILES = ("cifar-100-binary/train.bin", "cifar-100-binary/test.bin")
_BANKING = "PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
BANKING77 = {
    "train": File(
        f"{_BANKING}/train.csv", "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b"
    ),
    "test": File(
        f"{_BANKING}/test.csv", "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d"
    ),
}
CLINC150 = File(
    "clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data/data_full.json",
    "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
)


def mnist(root: str | Path | None = None) -> pd.DataFrame:
    """Return 60,000 and 10,000 handwritten digits, as bytes ``(28, 28)``."""
    return _images(*_idx_arrays("mnist", MNIST, root))


def fashion_mnist(root: str | Path | None = None) -> pd.DataFrame:
    """Return 60,000 and 10,000 pictures of ten kinds of clothing, as bytes ``(28, 28)``."""
    return _images(*_idx_arrays("fashion_mnist", FASHION_MNIST, root))


def permuted_mnist(
    n_tasks: int = 10, seed: int = 0, root: str | Path | None = None
) -> pd.DataFrame:
    """Return all of MNIST for each ``task``, with a different random order of the pixels."""
    require_count("n_tasks", n_tasks)
    require_count("seed", seed, least=0)
    x, y, n_train = _idx_arrays("mnist", MNIST, root)
    random, rows = np.random.default_rng([seed, 11]), x.reshape(len(x), -1)
    orders = (random.permutation(rows.shape[1]) for _ in range(n_tasks))
    tasks = [_images(rows.take(order, 1).reshape(x.shape), y, n_train) for order in orders]
    named = (task.assign(task=f"permutation {number}") for number, task in enumerate(tasks, 1))
    return pd.concat(named, ignore_index=True)


def cifar100(root: str | Path | None = None) -> pd.DataFrame:
    """Return 50,000 and 10,000 photographs of 100 classes, as bytes ``(3, 32, 32)``."""
    with tarfile.open(fetch(CIFAR100, root)) as archive:
        files: Any = map(archive.extractfile, _CIFAR100_FILES)
        # A row is the coarse label, the fine one, and the three planes of colour.
        train, test = (np.frombuffer(file.read(), np.uint8).reshape(-1, 3074) for file in files)
    rows = np.concatenate([train, test])
    return _images(rows[:, 2:].reshape(-1, 3, 32, 32), rows[:, 1], len(train))


def banking77(root: str | Path | None = None) -> pd.DataFrame:
    """Return 10,003 and 3,080 questions to a bank, of 77 intents."""
    if copy := _local_copy("banking77.csv.gz", root):
        return _texts(pd.read_csv(copy, dtype=str, na_filter=False))
    parts = []
    for split, file in BANKING77.items():
        path = fetch(file, data_folder(root) / "banking77")
        parts.append(pd.read_csv(path, na_filter=False).assign(split=split))
    return _texts(pd.concat(parts))


def clinc150(root: str | Path | None = None) -> pd.DataFrame:
    """Return 15,000 and 4,500 requests to an assistant, of 150 intents."""
    if copy := _local_copy("clinc150.csv.gz", root):
        return _texts(pd.read_csv(copy, dtype=str, na_filter=False))
    splits = json.loads(fetch(CLINC150, data_folder(root) / "clinc150").read_bytes())
    return _texts(pd.DataFrame([*row, split] for split, rows in splits.items() for row in rows))


def _local_copy(name: str, root: str | Path | None) -> Path | None:
    """Find a copy that the user has put in the data folder, which saves the download."""
    places = (data_folder(root) / name, data_folder(root) / "continual" / name)
    return next(filter(Path.is_file, places), None)


def _idx_arrays(
    name: str, files: list[File], root: str | Path | None
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return all images and labels, and how many of them are for training."""
    if copy := _local_copy(f"{name}.npz", root):
        with np.load(copy, allow_pickle=False) as archive:
            keys = ("x_train", "y_train", "x_test", "y_test")
            if missing := [key for key in keys if key not in archive]:
                raise InputError(f"{str(copy)!r} has no array {missing[0]!r}.")
            arrays = [archive[key] for key in keys]
    else:
        packed = (fetch(file, data_folder(root) / name).read_bytes() for file in files)
        arrays = [_idx_array(gzip.decompress(contents)) for contents in packed]
    return np.concatenate(arrays[::2]), np.concatenate(arrays[1::2]), len(arrays[0])


def _idx_array(contents: bytes) -> np.ndarray:
    shape = np.frombuffer(contents, ">u4", count=contents[3], offset=4)
    return np.frombuffer(contents, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _images(x: np.ndarray, y: np.ndarray, n_train: int) -> pd.DataFrame:
    split = np.where(np.arange(len(y)) < n_train, "train", "test")
    table = pd.DataFrame({"x": np.fromiter(x, object), "y": y.astype(int), "split": split})
    return with_source(table, input="x")


def _texts(table: pd.DataFrame) -> pd.DataFrame:
    table = table.set_axis(["x", "y", "split"], axis=1)
    table = table[table["split"].isin(["train", "test"])].reset_index(drop=True)
    return with_source(table, input="x")
