"""Turn tables into tensors. Some columns become the modes, and another may give the values."""
