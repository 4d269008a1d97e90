"""Fits that do not see some cells: which those are, sums over the rest, and the prior."""
