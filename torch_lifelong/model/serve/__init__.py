"""Frozen models: the predictor of single records, and exported programs."""
