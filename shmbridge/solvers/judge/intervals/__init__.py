"""These modules measure what intervals need: the noise of each slice, and how much larger errors are in gaps."""
