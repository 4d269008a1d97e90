"""These modules check a user's settings, choose a method for them, and make its options. They load no Numba."""
