"""CUDA kernels: numba-cuda for sparse work, and CuPy for dense algebra."""
