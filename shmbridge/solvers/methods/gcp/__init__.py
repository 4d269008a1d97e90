"""Generalised CP: samples, their gradient, and Adam's epochs."""
