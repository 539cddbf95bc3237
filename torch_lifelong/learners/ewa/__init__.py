"""EWA-LL: exponential weights over representations, with an online head within each task."""
