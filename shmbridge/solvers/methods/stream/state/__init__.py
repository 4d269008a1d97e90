"""Hold what a stream remembers, and save it as records."""
