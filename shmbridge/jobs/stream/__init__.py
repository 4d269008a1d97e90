"""This package feeds steps to a stream, from a producer that pushes them or from the slices of a tensor."""
