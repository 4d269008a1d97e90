"""What runs the kernels: their compiler, its cache, and threads."""
