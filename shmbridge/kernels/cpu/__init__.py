"""Numba kernels, compiled on demand and cached."""
