"""This package handles the names of modes and of indices, and the order in which those names sort."""
