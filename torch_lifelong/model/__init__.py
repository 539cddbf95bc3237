"""From tables to predictions, and to files."""

from torch_lifelong.model.model import Model, load

__all__ = ["Model", "load"]
