"""Pickles of what a config cannot describe, such as a user's network. They load only with trust.

Pickles name the functions ``_blank_parametrized`` and ``_load_script``, so those must not move.
"""

import io
import sys
from operator import attrgetter
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import nn
from torch.func import debug_unwrap
from torch.nn.utils import parametrize

from torch_lifelong.errors import InputError

PYTHON = "{}.{}".format(*sys.version_info)


def pickled(value: Any) -> dict[str, Any]:
    """Return a config that holds an object's pickle, or refuse an object that would not load."""
    named = value if isinstance(value, type | FunctionType) else type(value)
    config = {"module": named.__module__, "class": named.__name__}

    class Pickler(_Pickler):
        def note_code(self) -> None:
            config["python"] = PYTHON

    packed = io.BytesIO()
    try:
        torch.save(value, packed, SimpleNamespace(__name__="pickle", Pickler=Pickler))
        # Loading a class that was pickled with its code would replace the living class's methods.
        if "python" not in config:
            with torch.random.fork_rng(devices=[]):
                _load(packed.getvalue())
    except Exception as error:  # An object's own pickling methods may raise anything.
        raise InputError(
            f"{named.__name__} cannot be saved, as pickling it fails: {error}. Leave that part "
            "out in its __getstate__, and make it again in its __setstate__."
        ) from error
    return config | {"pickle": torch.frombuffer(bytearray(packed.getbuffer()), dtype=torch.uint8)}


def unpickled(config: dict[str, Any]) -> Any:
    """Rebuild the object in a config from ``pickled``. This runs the code that the pickle names."""
    if config.get("python", PYTHON) != PYTHON:
        raise InputError(
            f"This model's {config['class']} holds a lambda or a local class, which was saved as "
            f"code for Python {config['python']}. Load it with that version, and not {PYTHON}."
        )
    return _load(config["pickle"].numpy().tobytes())


def is_importable(value: Any) -> bool:
    """Tell whether a class or a function can be found again by its module and its name."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return getattr(module, getattr(value, "__name__", ""), None) is value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles parametrized and scripted layers, lambdas and local classes."""

    def note_code(self) -> None:
        """Record that the pickle holds code, which suits only this version of Python."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, packed := io.BytesIO())
            return _load_script, (packed.getvalue(),)
        # Pruning keeps its last weight, which under torch.func is a wrapper with no storage.
        if isinstance(value, torch.Tensor) and (plain := debug_unwrap(value)) is not value:
            return plain.detach().__reduce_ex__(2)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            kind: Any = parametrize.type_before_parametrizations(value)
            state = kind.__getstate__(value)
            # weight_norm's hook for old state dicts is a local function, and is not needed here.
            hooks = state["_load_state_dict_pre_hooks"]
            state["_load_state_dict_pre_hooks"] = type(hooks)(
                pair for pair in hooks.items() if "_weight_norm_compat" not in repr(pair[1].hook)
            )
            return _blank_parametrized, (kind, list(state["_modules"]["parametrizations"])), state
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            # cloudpickle would save a script's classes with all the global variables that they use.
            try:
                if attrgetter(value.__qualname__)(sys.modules["__main__"]) is value:
                    return NotImplemented
            except AttributeError:
                pass
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, FunctionType):
            self.note_code()
        return reduced


def _blank_parametrized(kind: type[nn.Module], names: list[str]) -> nn.Module:
    """Make an empty layer of the class that torch derives when these tensors are parametrized."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name in names:
        layer.register_buffer(name, torch.empty(0))
    vars(layer)["_flat_weights_names"] = []  # A recurrent layer reads this to set any attribute.
    for name in names:
        parametrize.register_parametrization(layer, name, nn.Identity())
    vars(layer).clear()
    return layer


def _load_script(packed: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(packed), map_location="cpu")


def _load(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
