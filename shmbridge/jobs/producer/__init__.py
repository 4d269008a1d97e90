"""This package is the producer's side: it cuts a tensor into parts, publishes them, and waits for the model."""
