"""These modules truncate the axes of a dense tensor, working in place on the blocks that its producer chose."""
