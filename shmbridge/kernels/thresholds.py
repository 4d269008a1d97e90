"""Thresholds that kernels and solvers share. Unlike the kernels, they load no Numba."""

LEAST_SQUARE = 1e-280  # a smaller one counts as 0, since its inverse would overflow

# Shares of a row's mass. A product cannot leave zero, so no entry gets there; one that wants to grow starts higher.
FLOOR, LIFT = 1e-12, 1e-6
TINY = 1e-290
