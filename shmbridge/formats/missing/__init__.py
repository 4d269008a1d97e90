"""Read the ways in which a user says which cells are missing."""
