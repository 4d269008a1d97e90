"""Judging models: the best of several starts, the choice of rank, and the cells that fit worst."""
