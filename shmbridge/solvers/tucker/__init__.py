"""Tucker forms of dense tensors."""
