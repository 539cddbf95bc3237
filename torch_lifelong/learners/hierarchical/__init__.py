"""A random-coefficients model, learned one task at a time."""

from torch_lifelong.learners.hierarchical.learner import Hierarchical

__all__ = ["Hierarchical"]
