"""These modules let APR learn a prior for the entries, where cells are missing."""
