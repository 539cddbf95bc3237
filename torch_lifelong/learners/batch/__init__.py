"""Learners that fit what is shared to all tasks at once."""
