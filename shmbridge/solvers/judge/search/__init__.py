"""These modules search for the best model, over ranks and starts."""
