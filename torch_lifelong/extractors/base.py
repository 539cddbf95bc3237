"""What an extractor is, and how any module becomes one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.func import debug_unwrap

from torch_lifelong.core.images import open_image
from torch_lifelong.errors import InputError, listing, require, require_count

PRECISIONS = {"32": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Extractor(nn.Module):
    """A subclass writes ``prepare``, and a ``forward`` from its result to features ``(n, d)``.

    An extractor is always in evaluation mode: dropout is off, and batch-norm statistics stay.
    """

    def prepare(self, items: Sequence[Any]) -> Any:
        """Load raw inputs as one batch on the CPU. This may run in a worker process."""
        raise NotImplementedError

    def adapt(self, batch: Tensor) -> None:
        """Make any weights whose size depends on the input, before training."""

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Pruning and weight_norm keep a computed weight, which torch refuses to copy.
        for layer in self.modules():
            for value in vars(layer).values():
                if isinstance(value, Tensor):
                    memo[id(value)] = debug_unwrap(value).detach().clone()
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin


class Network(Extractor):
    """Any ``nn.Module`` as an extractor. Its output is flattened.

    It gets images as ``(n, 3, size, size)`` from 0 to 1, arrays stacked (bytes are scaled
    likewise), and texts as a list.
    """

    def __init__(self, module: nn.Module, size: int = 224) -> None:
        super().__init__()
        require(isinstance(module, nn.Module), "extractor", module, "an nn.Module")
        require_count("size", size)
        self.module, self.size = module, size
        self.eval()

    def prepare(self, items: Sequence[Any]) -> Any:
        """Stack the inputs."""
        return list(items) if isinstance(items[0], str) else stacked(items, self.size)

    def forward(self, batch: Any) -> Tensor:
        """Run the module."""
        if isinstance(batch, Tensor) and (batch.is_floating_point() or batch.dtype == torch.uint8):
            held = (each for each in self.parameters() if each.is_floating_point())
            batch = floats(batch, next(held, batch.new_empty(0, dtype=torch.float32)))
        features = self.module(batch)
        require(isinstance(features, Tensor), "The extractor's output", type(features), "a tensor")
        return features[:, None] if features.ndim == 1 else features.flatten(1)


def as_extractor(module: nn.Module) -> Extractor:
    """Wrap a module, unless it is an extractor."""
    return module.eval() if isinstance(module, Extractor) else Network(module)


def set_training(network: nn.Module, mode: bool) -> None:
    """Set the mode of every layer, even an extractor's. Frozen layers stay in evaluation mode."""
    for layer in network.modules():
        trainable = [weight.requires_grad for weight in layer.parameters(recurse=False)]
        is_frozen = vars(layer).get("is_frozen") or (bool(trainable) and not any(trainable))
        layer.training = mode and not is_frozen


@contextmanager
def training(network: nn.Module, mode: bool) -> Iterator[None]:
    """Set training or evaluation mode for a block, and then restore each layer's mode.

    Recurrent layers always stay in training mode, which cuDNN needs for their backward pass. To
    evaluate, their dropout is set to zero.
    """
    before = [(layer, layer.training) for layer in network.modules()]
    recurrent = [(layer, layer.dropout) for layer, _ in before if isinstance(layer, nn.RNNBase)]
    set_training(network, mode)
    for layer, _ in recurrent:
        layer.training, layer.dropout = True, layer.dropout * layer.training
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
        for layer, dropout in recurrent:
            layer.dropout = dropout


def pixels(items: Sequence[Any], size: int, *, colour: bool = True) -> Tensor:
    """Scale images and crop their centres, to bytes ``(n, 3 or 1, size, size)``."""
    images = (ImageOps.fit(open_image(item), (size, size)) for item in items)
    arrays = [np.atleast_3d(np.asarray(im if colour else im.convert("L"))) for im in images]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous()


def stacked(items: Sequence[Any], size: int) -> Tensor:
    """Stack arrays as they are, or images at one size."""
    if isinstance(items[0], str | Path | Image.Image):
        return pixels(items, size)
    arrays = [item.numpy(force=True) if isinstance(item, Tensor) else item for item in items]
    if len(shapes := {np.shape(array) for array in arrays}) > 1:
        raise InputError(f"The inputs have several shapes: {listing(shapes)}.")
    return torch.from_numpy(np.stack(arrays))


def floats(batch: Tensor, like: Tensor) -> Tensor:
    """Cast to the dtype of ``like``, scaling bytes to at most 1."""
    return batch.to(like.dtype) / 255 if batch.dtype == torch.uint8 else batch.to(like.dtype)


def check_precision(precision: object, key: str = "precision") -> str:
    """Return one of Lightning's names of a precision, as ``PRECISIONS`` spells it."""
    name = str(precision).removesuffix("-true")
    require(name in PRECISIONS, key, precision, f"one of {listing(PRECISIONS)}")
    return name


def mixed_precision(precision: object, device: torch.device) -> AbstractContextManager[Any]:
    """Return the autocast for a precision."""
    name = check_precision(precision)
    return torch.autocast(device.type, PRECISIONS[name], enabled=name != "32")


def optional(package: str, extra: str) -> Any:
    """Import a heavy package, or say how to install it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"This extractor needs {package} ({error}): pip install 'torch-lifelong[{extra}]'"
        ) from error
