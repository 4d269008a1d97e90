"""These modules say what a method is, and what its solver is asked to do."""
