"""These modules let ALS learn a prior for the rows, where cells are missing."""
