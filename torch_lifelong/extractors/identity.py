"""The hashes by which cached features are known to come from the same extractor."""

import hashlib
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from threading import Lock

import torch
from torch import Tensor, nn

from torch_lifelong.errors import InputError

LIBRARIES = ("torch", "transformers", "timm", "torchvision")  # Their source is not hashed.
DECODING = 3  # Raise this when image decoding changes, so that cached features are not reused.
_PLAIN = (str, int, float, dict)  # The types of attribute that are hashed on our own extractors.
_BOOKKEEPING = frozenset(vars(nn.Module()))  # The attributes that every module has.
_PARSING = Lock()  # Python 3.11's parser, which finds a class's source, is not thread-safe.


def design_hash(extractor: nn.Module) -> str:
    """Hash the layers, and the source and attributes of any class that is not a library's."""
    parts = [repr(extractor), f"decoding {DECODING}"]
    for module in extractor.modules():
        kind = type(module)
        if (package := kind.__module__.partition(".")[0]) in LIBRARIES:
            continue
        parts.append(repr(getattr(getattr(kind.forward, "__code__", None), "co_code", None)))
        with _PARSING, suppress(OSError, TypeError):  # A class typed at a prompt has no source.
            parts.append(inspect.getsource(kind))
        for name, value in sorted(vars(module).items()):
            if name in _BOOKKEEPING:
                continue
            if isinstance(value, Tensor):
                parts.append(tensors_hash([value]))
            elif package != "torch_lifelong" or isinstance(value, _PLAIN):
                parts.append(f"{name}={value!r}")
    text = re.sub(r" at 0x[0-9a-f]+", "", "\n".join(parts))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def weights_hash(extractor: nn.Module) -> str:
    """Hash the parameters and buffers."""
    tensors = list(chain(extractor.parameters(), extractor.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InputError("The extractor has lazy layers. Run it once, so that they get weights.")
    return tensors_hash(tensors)[:16]


def tensors_hash(tensors: Iterable[Tensor]) -> str:
    """Hash the values of tensors of any dtype."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
