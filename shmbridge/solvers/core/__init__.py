"""These modules state the problem that all methods share: a model against cells, under a loss, with penalties."""
