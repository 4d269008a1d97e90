"""How badly a model explains each slice of a mode, beside a constant."""

import numpy as np

from shmbridge.tensor import Matrix

WORST = 1000.0  # where the constant is exact


def as_score(excess: Matrix, of_constant: Matrix, rounding: Matrix | float) -> Matrix:
    """0 is exact, and 1 is no better than the constant."""
    return np.where(excess > rounding, excess / np.maximum(of_constant, np.abs(excess) / WORST + 1e-300), 0)
