"""A bank of shared representations under small heads per task."""
