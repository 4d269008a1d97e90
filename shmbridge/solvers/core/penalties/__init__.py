"""These modules hold the penalties, the priors and the constraints."""
