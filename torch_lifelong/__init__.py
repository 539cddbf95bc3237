"""Lifelong learning in PyTorch: learn a stream of small, related tasks one after another."""

from typing import TYPE_CHECKING

from torch_lifelong.utils.lazy import lazy_names

if TYPE_CHECKING:
    from torch_lifelong.core.task import Task
    from torch_lifelong.model import Model, load
    from torch_lifelong.utils.limits import Limits

__all__ = ["Limits", "Model", "Task", "load"]
__version__ = "0.1.0"

__getattr__, __dir__ = lazy_names(
    __name__, {"Limits": "utils.limits", "Model": "model", "load": "model", "Task": "core.task"}
)
