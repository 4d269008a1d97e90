"""These modules fit CP models to counts."""
