"""Learners whose tasks are sparse mixes of shared components."""
