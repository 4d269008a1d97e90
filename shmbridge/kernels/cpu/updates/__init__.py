"""These kernels update the rows of a factor once its MTTKRP is known."""
