"""Learners that choose among, or mix, other learners."""
