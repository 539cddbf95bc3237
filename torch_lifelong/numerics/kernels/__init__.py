"""Fused CPU loops, compiled by Numba on first use and cached on disk.

Each has a twin in torch for other devices. Import them late: Numba is slow to load.
"""
