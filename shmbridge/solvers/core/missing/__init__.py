"""These modules take the missing cells out of a tensor."""
