"""The contents of ``model.pt``: each module is saved as its constructor's arguments and state."""

import inspect
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_lifelong.errors import InputError
from torch_lifelong.extractors import Network
from torch_lifelong.heads import Head
from torch_lifelong.model.persist.migrations import FORMAT, migrated

# A class that one of these packages exports is saved under the package's name, so that it can move.
PACKAGES = (
    "torch_lifelong.learners",
    "torch_lifelong.learners.continual",
    "torch_lifelong.extractors",
    "torch_lifelong.heads",
    "torch_lifelong.representations",
    "torch.nn",
)


def contents(learner: nn.Module, extractor: nn.Module | None, **plain: Any) -> dict[str, Any]:
    """Return what ``model.pt`` holds: the modules' configs and states, and the plain values."""
    return {
        "format": FORMAT,
        **plain,
        "learner": get_config(learner),
        "state": _cpu_state(learner),
        "extractor": get_config(extractor),
        "extractor_state": extractor and _cpu_state(extractor),
    }


@contextmanager
def rebuilt(saved: Any, file: Path, trust: bool) -> Iterator[dict[str, Any]]:
    """Yield a file's contents with the modules rebuilt. A missing part is reported as damage."""
    damaged = f"{str(file)!r} is damaged, or is not a torch_lifelong model."
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise InputError(damaged)
    if saved["format"] > FORMAT:
        raise InputError(
            f"{str(file)!r} has format {saved['format']}, and this version reads up to "
            f"{FORMAT}. Upgrade torch_lifelong."
        )
    try:
        saved = migrated(saved)
        for key, state in (("learner", "state"), ("extractor", "extractor_state")):
            saved[key] = from_config(saved[key], trust=trust)
            if saved[key] is not None:
                saved[key].load_state_dict(saved[state], assign=True)
        yield saved
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(damaged) from error


def get_config(value: Any) -> Any:
    """Describe an object in plain values. It must keep its constructor's arguments by name."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float | Tensor):
        return value
    if isinstance(value, tuple):
        return tuple(get_config(item) for item in value)
    if isinstance(value, list | nn.ModuleList):
        return [get_config(item) for item in value]
    if isinstance(value, dict | nn.ModuleDict):
        return {"items": {key: get_config(item) for key, item in value.items()}}
    if inspect.isroutine(value) or isinstance(value, type):
        if "<" in (name := value.__qualname__):  # a lambda, or a definition inside a function
            raise InputError(f"To be saved, {name} must be defined at the top level of a module.")
        return {"module": value.__module__, "class": value.__name__}
    if (kind := type(value)) is partial:
        raise InputError("A partial cannot be saved. Use a function at the top level of a module.")
    if kind is nn.Sequential:
        return {"layers": get_config(dict(value._modules))}
    if kind is Network:
        wrapped = {"module": _network_config(value.module), "size": value.size}
        return {"module": "torch_lifelong.extractors", "class": "Network", "arguments": wrapped}
    exporters = (p for p in PACKAGES if getattr(import_module(p), kind.__name__, None) is kind)
    module = next(exporters, kind.__module__)
    return {"module": module, "class": kind.__name__, "arguments": _arguments(value)}


def _arguments(value: Any) -> dict[str, Any]:
    """Read an object's constructor arguments back from its attributes."""
    kind, arguments = type(value), {}
    is_torch = kind.__module__.startswith("torch.nn.")
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        # Torch's layers keep the flag `bias` as a tensor or None, and some options not at all.
        if is_torch and name == "bias" and not isinstance(getattr(value, name, True), bool):
            arguments[name] = value.bias is not None
        elif hasattr(value, name):
            arguments[name] = get_config(getattr(value, name))
        elif not is_torch or parameter.default is parameter.empty:
            raise InputError(f"To be saved, {kind.__name__} must keep {name!r} as self.{name}.")
    return arguments


def from_config(config: Any, *, trust: bool) -> Any:
    """Rebuild what ``get_config`` described. Code from outside ``PACKAGES`` needs ``trust``."""
    if isinstance(config, list | tuple):
        return type(config)(from_config(item, trust=trust) for item in config)
    if not isinstance(config, dict):
        return config
    if "items" in config:
        return {key: from_config(item, trust=trust) for key, item in config["items"].items()}
    if "layers" in config:
        return nn.Sequential(OrderedDict(from_config(config["layers"], trust=trust)))
    module, name = config["module"], config["class"]
    if not trust and ("pickle" in config or not _is_safe(module, name)):
        raise InputError(
            f"This model needs the class {module}.{name}, and loading it runs that code. "
            "If you trust the file, pass trust=true (in Python, trust=True)."
        )
    try:
        if "pickle" in config:
            packed = io.BytesIO(config["pickle"].numpy().tobytes())
            return torch.load(packed, map_location="cpu", weights_only=False)
        kind = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"This model needs the class {module}.{name}: {error}. If its module is in the working "
            "folder, run the command through Python, as in 'python -m torch_lifelong predict'."
        ) from error
    if "arguments" not in config:
        return kind
    arguments = {key: from_config(item, trust=trust) for key, item in config["arguments"].items()}
    return kind(**arguments)


def _cpu_state(module: nn.Module) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in module.state_dict().items()}


def _network_config(module: nn.Module) -> Any:
    """Describe a user's network if it has only torch's layers and rebuilds alike, or pickle it."""
    if all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules()):
        with suppress(InputError, TypeError, ValueError), torch.random.fork_rng(devices=[]):
            described = get_config(module)
            if repr(from_config(described, trust=False)) == repr(module):
                return described
    kind, packed = type(module), io.BytesIO()
    try:
        torch.save(module, packed)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(f"To be saved, {kind.__name__} must allow pickling: {error}") from error
    contents = torch.frombuffer(bytearray(packed.getbuffer()), dtype=torch.uint8)
    return {"module": kind.__module__, "class": kind.__name__, "pickle": contents}


def _is_safe(module: str, name: str) -> bool:
    """Tell whether a name is a module class or a head class that one of ``PACKAGES`` exports."""
    kind = getattr(import_module(module), name, None) if module in PACKAGES else None
    return isinstance(kind, type) and issubclass(kind, nn.Module | Head)
