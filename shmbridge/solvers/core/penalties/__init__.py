"""These modules hold the penalties and the constraints."""
