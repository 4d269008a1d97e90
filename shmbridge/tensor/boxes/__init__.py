"""Rectangular regions of an index space, and sets of them."""
