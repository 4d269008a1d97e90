"""Extrapolate a stream's factors between sweeps, by Nesterov's momentum."""

import numpy as np

from shmbridge.solvers.methods.recipes.momentum import momentum_after
from shmbridge.tensor import Matrix

MOST_MOMENTUM = 0.8  # a stream takes few sweeps, and has little time to recover from overshooting
MOST_RATIO = 10  # by which one sweep is taken to have changed an entry, so that one near zero does not leap


def capped_momentum(sweeps: float) -> float:
    """Return the momentum β after so many `sweeps`."""
    return min(momentum_after(sweeps), MOST_MOMENTUM)


def extrapolated_in_logs(current: Matrix, previous: Matrix, momentum: float, guard: float) -> Matrix:
    """Return current · (current / previous)^β, which keeps entries positive. The `guard` is added to both first."""
    ratios = ((current + guard) / (previous + guard)).clip(1 / MOST_RATIO, MOST_RATIO)
    return np.asarray(current * ratios**momentum)
