"""These modules turn what a user asks for into one method's options. None of them loads Numba."""
