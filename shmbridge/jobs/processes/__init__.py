"""This package starts other processes, ends them in order, and handles signals."""
