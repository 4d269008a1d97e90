"""Files to and from tensors and models."""
