"""These kernels serve updates in which each factor row has its own problem: with bounds, missing cells or a prior."""
