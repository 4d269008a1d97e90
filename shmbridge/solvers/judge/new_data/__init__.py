"""New data against a fitted model: only the rows of one mode are fitted."""
