"""Learners: what is carried from one task to the next."""

from torch_lifelong.learners.base import Learner, Solution
from torch_lifelong.learners.ella import ELLA
from torch_lifelong.learners.ewa.learner import EWALL
from torch_lifelong.learners.hierarchical import Hierarchical
from torch_lifelong.learners.isolated import Isolated
from torch_lifelong.learners.pooled import Pooled
from torch_lifelong.learners.records import Records

__all__ = ["ELLA", "EWALL", "Hierarchical", "Isolated", "Learner", "Pooled", "Records", "Solution"]
