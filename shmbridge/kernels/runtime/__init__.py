"""These modules compile the kernels, cache them, and run them on threads."""
