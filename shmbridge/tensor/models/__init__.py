"""This package holds the families of models as plain data, and the ways to compare models and pair them with data."""
