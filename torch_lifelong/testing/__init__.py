"""The rules that every learner keeps, as checks to run on your own."""

from torch_lifelong.testing.checks import check_learner

__all__ = ["check_learner"]
