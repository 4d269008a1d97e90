"""Tensors and models as text."""
