"""Learners: what is carried from one task to the next."""

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.solution import Solution
from torch_lifelong.core.state.records import Records
from torch_lifelong.learners.auto.learner import Auto
from torch_lifelong.learners.baselines import Isolated, Pooled
from torch_lifelong.learners.batch.pac_bayes import PACBayes
from torch_lifelong.learners.class_incremental import ClassIncremental
from torch_lifelong.learners.continual.learner import Continual
from torch_lifelong.learners.deep.fine_tuning import FineTuning
from torch_lifelong.learners.deep.learner import Deep
from torch_lifelong.learners.dictionary.ella import ELLA
from torch_lifelong.learners.dictionary.go_mtl import GOMTL
from torch_lifelong.learners.dictionary.sparse_coding import SparseCoding
from torch_lifelong.learners.ensembles.exp3 import EXP3
from torch_lifelong.learners.ensembles.portfolio import Portfolio
from torch_lifelong.learners.ewa.learner import EWALL
from torch_lifelong.learners.hierarchical.learner import Hierarchical
from torch_lifelong.learners.incremental_ridge import IncrementalRidge

__all__ = [
    "ELLA",
    "EWALL",
    "EXP3",
    "GOMTL",
    "Auto",
    "ClassIncremental",
    "Continual",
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
