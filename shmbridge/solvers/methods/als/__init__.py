"""These modules fit CP models by least squares."""
