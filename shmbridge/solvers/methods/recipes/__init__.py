"""These modules hold the parts that CP solvers are put together from."""
