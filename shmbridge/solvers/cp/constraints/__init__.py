"""Constraints and penalties on the columns of chosen modes."""
