"""The producer's verbs: cut a tensor into parts, publish them, and wait for the model."""
