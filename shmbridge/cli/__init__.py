"""This package is the command line. Each command parses its arguments, calls a job, and prints the result."""
