"""Kernels take arrays and fill or return arrays. They know nothing of MPI or of shared memory."""
