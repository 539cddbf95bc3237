"""Training runs and comparisons, from plain Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_lifelong.runs.comparison import compare
    from torch_lifelong.runs.data import Splits, split
    from torch_lifelong.runs.folder import Result
    from torch_lifelong.runs.training import train

__all__ = ["Result", "Splits", "compare", "split", "train"]

_HOMES = dict(zip(__all__, ("folder", "data", "comparison", "data", "training"), strict=True))


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a command loads only what it needs.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
