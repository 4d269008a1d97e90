"""Read tensors and models from text files."""
