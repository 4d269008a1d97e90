"""The names of modes and indices, and their order."""
