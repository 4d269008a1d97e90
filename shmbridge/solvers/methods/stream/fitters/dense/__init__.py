"""Fit a dense stream under a loss without a closed form, by replay and Newton's method."""
