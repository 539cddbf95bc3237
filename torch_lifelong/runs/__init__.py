"""Training runs and comparisons, from plain Python."""
