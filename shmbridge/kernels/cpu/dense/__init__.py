"""These functions multiply a dense block by factors, on BLAS."""
