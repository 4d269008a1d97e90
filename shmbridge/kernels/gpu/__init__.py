"""These kernels run on a GPU, with numba-cuda for sparse work and CuPy for dense algebra.

They follow the conventions of `kernels.cpu`. A CUDA kernel here is a plain function, which `Gpu.bind` compiles.
"""
