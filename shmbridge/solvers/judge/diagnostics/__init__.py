"""These modules measure what a model explains of its data, and where it fails."""
