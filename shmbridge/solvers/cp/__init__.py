"""CP by passes over all of the data, and the factors and guesses that every CP method uses."""
