"""EWA-LL over two backbones, against a ridge regression on both."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.benchmarks.feature_streams import Classes, Stream, features_folder
from scripts.benchmarks.protocol import configured, print_table
from torch_lifelong.core.inputs import Inputs
from torch_lifelong.data.datasets import data_folder
from torch_lifelong.extractors import Extraction, HuggingFace
from torch_lifelong.extractors.frozen import Frozen

BACKBONES = {"": "facebook/dinov2-small", "_resnet": "microsoft/resnet-50"}  # by a file's suffix
SEEDS = range(5)


def cifar_images(folder: Path) -> list[list[Any]]:
    """Return 40 images of each class, from a folder of ``class/image``."""
    return [sorted(each.glob("*.png"))[:40] for each in sorted(folder.glob("[!.]*/"))]


def omniglot_images(file: Path) -> list[list[Any]]:
    """Return 12 drawings of each of 300 characters, from an archive of ``x`` and ``y``."""
    with np.load(file) as arrays:
        drawings, labels = arrays["x"], arrays["y"]
    chosen = np.random.default_rng(0).permutation(np.unique(labels))[:300]
    return [list(drawings[labels == label][:12]) for label in chosen]


class Source(NamedTuple):
    """Where a data set's features are, and how to compute them."""

    stem: str  # of its feature files
    images: str  # within the data folder
    read: Callable[[Path], list[list[Any]]]
    pixels: int


SOURCES = {
    "CIFAR-100": Source("cifar100", "cifar100/train", cifar_images, 84),
    "Omniglot": Source("omniglot", "omniglot/background.npz", omniglot_images, 56),
}


def features(source: Source) -> tuple[Classes, list[int]] | None:
    """Return both backbones' features side by side and their widths, if there is a way to.

    If a file is missing, both backbones are run, as the other file does not name its images.
    Their features stay in the cache of the extractors.
    """
    files = [features_folder() / f"{source.stem}{suffix}.npz" for suffix in BACKBONES]
    if all(file.exists() for file in files):
        return Classes.read(*files), [np.load(file)["x"].shape[1] for file in files]
    if not (path := data_folder(None) / source.images).exists():
        print(f"Skipping {source.stem}: it needs {files[0]} and {files[1]}, or images in {path}.")
        return None
    classes = source.read(path)
    inputs, parts = Inputs(image for images in classes for image in images), []
    for name in BACKBONES.values():
        parts += Frozen(HuggingFace(name, source.pixels)).features(inputs, Extraction()).values()
    grouped = np.hstack(parts).reshape(len(classes), len(classes[0]), -1)
    return Classes(*np.split(grouped, 2, axis=1)), [part.shape[1] for part in parts]


def errors(stream: Stream, widths: list[int]) -> list[float]:
    """Return the ridge's error, and EWA-LL's with each backbone alone and with all its members."""
    common = ("learner=ewa_ll", "representation=backbones")
    sizes = f"+representation.widths={{dino:{widths[0]},resnet:{widths[1]}}}"
    makers = (configured(*common, sizes, f"representation.combine={on}") for on in (False, True))
    return [stream.ridge_error(widths), *(stream.error_of(make()) for make in makers)]


def rows(name: str, classes: Classes, widths: list[int]) -> Iterator[list[str]]:
    """Measure the fresh stream and the recurring one."""
    for kind, draw in (("fresh", classes.fresh), ("recurring", classes.recurring)):
        ridge, *ours = np.array([errors(draw(seed), widths) for seed in SEEDS]).T
        ratios = (f"{np.mean(own / ridge):.2f} ± {np.std(own / ridge):.2f}" for own in ours)
        yield [f"{name}, {kind}", f"{ridge.mean():.3f}", *ratios]


def main() -> None:
    """Print the table."""
    present = {name: read for name, source in SOURCES.items() if (read := features(source))}
    if present:
        header = ["stream", "ridge on both, error", "`combine=false`, over that", "EWA-LL"]
        print_table(header, (row for name, read in present.items() for row in rows(name, *read)))
