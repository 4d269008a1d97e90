"""Read a step where the procs hold it, and pass over its data."""
