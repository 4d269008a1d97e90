"""Truncating the axes of a dense tensor, on the blocks that its producer chose."""
