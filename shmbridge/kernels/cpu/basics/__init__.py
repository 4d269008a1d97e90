"""These are the parts that kernels are built from: rows as vectors, tiles of matrices, subscripts and logarithms."""
