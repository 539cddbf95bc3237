"""Extraction against a bare batched loop over the same files, and from the cache."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from scripts.benchmarks.protocol import print_table, seconds, spread
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.extractors import ConvNet, Extraction, Extractor, HuggingFace
from torch_lifelong.extractors.frozen import Frozen

BATCH = 32


def row(name: str, extractor: Extractor, items: list[object]) -> list[str]:
    """Time both in turns. Ours also hashes the weights and the inputs, and writes the cache."""

    def bare() -> None:
        with torch.no_grad():
            for start in range(0, len(items), BATCH):
                extractor(extractor.prepare(items[start : start + BATCH]))

    def ours(cache: str) -> None:
        Frozen(extractor).features(Inputs(items), Extraction(cache, BATCH, workers=0))

    times = []
    for _ in range(3):
        with TemporaryDirectory() as cache:
            times.append((seconds(bare), seconds(ours, cache), seconds(ours, cache)))
    plain, first, again = np.array(times).T
    rates = (f"{len(items) / np.median(each):,.1f}" for each in (plain, first, again))
    return [name, *rates, spread(plain / first, 2)]


def main() -> None:
    """Print the table."""
    random = np.random.default_rng(0)
    words = np.array(["the", "pupil", "school", "reads", "a", "long", "book", "today"])
    texts = [" ".join(random.choice(words, 20)) for _ in range(1024)]
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.jpg") for number in range(1024)]
        for file in files:
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).resize(
                (256, 256)
            ).save(file)
        text, image = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
        cases = [
            ("`convnet`", ConvNet(), files),
            (f"`{text}`", HuggingFace(text), texts),
            (f"`{image}`", HuggingFace(image), files[:64]),
        ]
        header = ["", "bare, inputs/s", "ours", "from the cache", "ours over bare"]
        print_table(header, (row(*case) for case in cases))
