"""Learners: what is carried from one task to the next."""

from torch_lifelong.learners.base import Learner, Solution
from torch_lifelong.learners.batch.go_mtl import GOMTL
from torch_lifelong.learners.batch.pac_bayes import PACBayes
from torch_lifelong.learners.batch.sparse_coding import SparseCoding
from torch_lifelong.learners.class_incremental import ClassIncremental
from torch_lifelong.learners.deep.fine_tuning import FineTuning
from torch_lifelong.learners.deep.learner import Deep
from torch_lifelong.learners.ella import ELLA
from torch_lifelong.learners.ewa.learner import EWALL
from torch_lifelong.learners.exp3 import EXP3
from torch_lifelong.learners.hierarchical import Hierarchical
from torch_lifelong.learners.incremental_ridge import IncrementalRidge
from torch_lifelong.learners.isolated import Isolated
from torch_lifelong.learners.pooled import Pooled
from torch_lifelong.learners.portfolio import Portfolio
from torch_lifelong.learners.records import Records

__all__ = [
    "ELLA",
    "EWALL",
    "EXP3",
    "GOMTL",
    "ClassIncremental",
    "Deep",
    "FineTuning",
    "Hierarchical",
    "IncrementalRidge",
    "Isolated",
    "Learner",
    "PACBayes",
    "Pooled",
    "Portfolio",
    "Records",
    "Solution",
    "SparseCoding",
]
