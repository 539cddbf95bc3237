"""Lifelong learning in PyTorch: learn a stream of small, related tasks one after another."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_lifelong.core.task import Task
    from torch_lifelong.model import Model, load
    from torch_lifelong.utils.limits import Limits

__all__ = ["Limits", "Model", "Task", "load"]
__version__ = "0.1.0"

_HOMES = {"Limits": "utils.limits", "Model": "model", "load": "model", "Task": "core.task"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
