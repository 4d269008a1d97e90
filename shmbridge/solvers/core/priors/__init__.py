"""These modules hold the distributions that a fit with missing cells learns for the rows of its factors."""
