"""A learner's class and constructor arguments as plain values, from which it can be rebuilt."""

import inspect
import io
import pickle
from collections import OrderedDict
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_lifelong.errors import InputError
from torch_lifelong.extractors import Network
from torch_lifelong.heads import Head

# Classes that these packages export are named by the package, so files outlive moves within it.
PACKAGES = (
    "torch_lifelong.learners",
    "torch_lifelong.extractors",
    "torch_lifelong.heads",
    "torch_lifelong.representations",
    "torch.nn",
)


def describe(value: Any) -> Any:
    """Describe an object whose constructor arguments are kept under their own names."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float | Tensor):
        return value
    if isinstance(value, tuple):
        return tuple(describe(item) for item in value)
    if isinstance(value, list | nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, dict | nn.ModuleDict):
        return {"items": {key: describe(item) for key, item in value.items()}}
    if inspect.isroutine(value) or isinstance(value, type):
        if "<" in value.__qualname__:
            raise InputError(
                f"To be saved, {value.__qualname__} must be defined at a module's top."
            )
        return {"module": value.__module__, "class": value.__name__}
    kind = type(value)
    if kind is nn.Sequential:
        return {"layers": describe(dict(value._modules))}
    if kind is Network:
        wrapped = {"module": _describe_foreign(value.module), "size": value.size}
        return {"module": "torch_lifelong.extractors", "class": "Network", "arguments": wrapped}
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if kind.__module__.startswith("torch.nn."):
                # Torch's layers keep `bias` as the weights, and some options not at all.
                if name == "bias" and not isinstance(getattr(value, name, True), bool):
                    arguments[name] = value.bias is not None
                    continue
                if not hasattr(value, name) and parameter.default is not parameter.empty:
                    continue
            if not hasattr(value, name):
                raise InputError(f"To be saved, {kind.__name__} must keep {name!r} as self.{name}.")
            arguments[name] = describe(getattr(value, name))
    homes = (name for name in PACKAGES if getattr(import_module(name), kind.__name__, None) is kind)
    return {"module": next(homes, kind.__module__), "class": kind.__name__, "arguments": arguments}


def build(blueprint: Any, *, trust: bool) -> Any:
    """Undo ``describe``. Anything but our classes and torch's layers needs ``trust``."""
    if isinstance(blueprint, list | tuple):
        return type(blueprint)(build(item, trust=trust) for item in blueprint)
    if not isinstance(blueprint, dict):
        return blueprint
    if "items" in blueprint:
        return {key: build(item, trust=trust) for key, item in blueprint["items"].items()}
    if "layers" in blueprint:
        return nn.Sequential(OrderedDict(build(blueprint["layers"], trust=trust)))
    module, name = blueprint["module"], blueprint["class"]
    if not trust and ("pickle" in blueprint or not _is_part(module, name)):
        raise InputError(
            f"This model needs the class {module}.{name}, and loading it runs that code. "
            "If you trust the file, pass trust=true (in Python, trust=True)."
        )
    try:
        if "pickle" in blueprint:
            packed = io.BytesIO(blueprint["pickle"].numpy().tobytes())
            return torch.load(packed, map_location="cpu", weights_only=False)
        kind = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"This model needs the class {module}.{name}: {error}. For a module in the working "
            "folder, start the command as in 'python -m torch_lifelong predict'."
        ) from error
    if "arguments" not in blueprint:
        return kind
    return kind(**{key: build(item, trust=trust) for key, item in blueprint["arguments"].items()})


def _describe_foreign(module: nn.Module) -> Any:
    """Pickle a network, unless it is of torch's layers alone: it may have been altered by hand."""
    if all(type(each).__module__.startswith("torch.nn.") for each in module.modules()):
        with suppress(InputError, TypeError, ValueError), torch.random.fork_rng(devices=[]):
            described = describe(module)
            if repr(build(described, trust=False)) == repr(module):
                return described
    kind, packed = type(module), io.BytesIO()
    try:
        torch.save(module, packed)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(f"To be saved, {kind.__name__} must allow pickling: {error}") from error
    contents = torch.frombuffer(bytearray(packed.getbuffer()), dtype=torch.uint8)
    return {"module": kind.__module__, "class": kind.__name__, "pickle": contents}


def _is_part(module: str, name: str) -> bool:
    found = getattr(import_module(module), name, None) if module in PACKAGES else None
    return isinstance(found, type) and issubclass(found, nn.Module | Head)
