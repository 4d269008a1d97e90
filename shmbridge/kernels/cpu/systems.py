"""Many small least-squares systems, one for each factor row. The lanes of a vector hold different rows."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.rows import filled, if_less, rows
from shmbridge.kernels.runtime.compiler import Kernel, helper
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

LANES = 16
SWEEPS = 8  # of coordinate descent. A fixed number, so that a row's result does not depend on its neighbours


@Kernel
def solve_each(
    solutions: Matrix, sides: Matrix, grams: Matrix, ridges: Matrix, kinds: Indices, singular: float, nonneg: bool
) -> None:
    """Row i minimises ``a (G + diag(d)) aᵀ - 2 a sides[i]``, with the G and d of ``kinds[i]`` in `grams` and `ridges`.

    With `nonneg`, it descends from the solution that it holds. Rows of one kind are cheapest side by side.
    """
    count, rank = solutions.shape
    system, side, point = np.zeros((rank * rank, LANES)), np.zeros((rank, LANES)), np.zeros((rank, LANES))
    inverses, loaded = np.zeros((rank, LANES)), np.full(LANES, -1)
    for first in range(0, count, LANES):
        lanes, is_current = min(LANES, count - first), True
        for lane in range(lanes):
            is_current &= loaded[lane] == kinds[first + lane]
            for r in range(rank):
                side[r, lane], point[r, lane] = sides[first + lane, r], solutions[first + lane, r]
        for lane in range(0 if is_current else lanes):
            kind = loaded[lane] = kinds[first + lane]
            for r in range(rank):
                for s in range(rank):
                    system[np.uint64(r * rank + s), lane] = grams[kind, np.uint64(r), np.uint64(s)]
                system[r * rank + r, lane] += ridges[kind, r]
        g, b, a = rows(system, LANES, LANES, 0), rows(side, LANES, LANES, 0), rows(point, LANES, LANES, 0)
        if nonneg:
            _descend(g, b, a, rows(inverses, LANES, LANES, 0), rank)
        else:
            if not is_current:
                _factorise(g, rows(inverses, LANES, LANES, 0), rank, singular)
            _substitute(g, b, a, rows(inverses, LANES, LANES, 0), rank)
        for lane in range(lanes):
            for r in range(rank):
                solutions[first + lane, r] = point[r, lane]


@helper
def _descend(g: Any, b: Any, a: Any, inverses: Any, rank: int) -> None:
    """An entry that has no effect stays, so that its component can come back to life."""
    for r in range(rank):
        inverses[r] = if_less(filled(g, LEAST_SQUARE), g[r * rank + r], 1.0 / g[r * rank + r], 0.0)
    for _ in range(SWEEPS):
        for r in range(rank):
            residual, other = b[r], filled(g, 0.0)
            for s in range(rank):  # two chains hide the latency of the additions
                residual, other = other - g[r * rank + s] * a[s], residual
            moved = a[r] + (residual + other) * inverses[r]
            a[r] = if_less(moved, 0.0, 0.0, moved)


@helper
def _factorise(g: Any, inverses: Any, rank: int, singular: float) -> None:
    """G = L D Lᵀ in place: L below the diagonal, and D Lᵀ above it. A component that depends on earlier ones gets 0."""
    for r in range(rank):
        whole = g[r * rank + r]
        for s in range(r + 1):
            rest = g[r * rank + s]
            for k in range(s):
                rest = rest - g[k * rank + r] * g[s * rank + k]
            g[s * rank + r] = rest
            if s < r:
                g[r * rank + s] = rest * inverses[s]
        inverses[r] = if_less(singular * whole + LEAST_SQUARE, g[r * rank + r], 1.0 / g[r * rank + r], 0.0)


@helper
def _substitute(g: Any, b: Any, a: Any, inverses: Any, rank: int) -> None:
    for r in range(rank):
        rest = b[r]
        for k in range(r):
            rest = rest - g[r * rank + k] * b[k]
        b[r] = rest
    for r in range(rank - 1, -1, -1):
        rest = b[r] * inverses[r]
        for k in range(r + 1, rank):
            rest = rest - g[k * rank + r] * a[k]
        a[r] = rest
