"""CP of a stream of steps, each of which is seen once."""
