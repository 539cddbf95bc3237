"""Learners that train their extractor."""
