"""A learner's class and constructor arguments as plain values, from which it can be rebuilt."""

import inspect
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor, nn

from torch_lifelong.errors import InputError

# Classes that these packages export are named by the package, so files outlive moves within it.
PACKAGES = ("torch_lifelong.learners",)


def describe(value: Any) -> Any:
    """Describe an object whose constructor arguments are kept under their own names."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float | Tensor):
        return value
    if isinstance(value, list | tuple | nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, dict | nn.ModuleDict):
        return {"items": {key: describe(item) for key, item in value.items()}}
    kind = type(value)
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if not hasattr(value, name):
                raise InputError(f"To be saved, {kind.__name__} must keep {name!r} as self.{name}.")
            arguments[name] = describe(getattr(value, name))
    homes = (name for name in PACKAGES if getattr(import_module(name), kind.__name__, None) is kind)
    return {"module": next(homes, kind.__module__), "class": kind.__name__, "arguments": arguments}


def build(blueprint: Any, *, trust: bool) -> Any:
    """Undo ``describe``. A class from outside this package is imported only on ``trust``."""
    if isinstance(blueprint, list):
        return [build(item, trust=trust) for item in blueprint]
    if not isinstance(blueprint, dict):
        return blueprint
    if "items" in blueprint:
        return {key: build(item, trust=trust) for key, item in blueprint["items"].items()}
    module, name = blueprint["module"], blueprint["class"]
    if not trust and not (module in PACKAGES and name in import_module(module).__all__):
        raise InputError(
            f"This model needs the class {module}.{name}, and loading it runs that code. "
            "If you trust the file, pass trust=true (in Python, trust=True)."
        )
    try:
        kind = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"This model needs the class {module}.{name}: {error}.") from error
    return kind(**{key: build(item, trust=trust) for key, item in blueprint["arguments"].items()})
