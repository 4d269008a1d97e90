"""This package describes rectangular regions of an index space, and sets of them."""
