"""These kernels pass over a list of cells, such as the nonzeros of a sparse part."""
