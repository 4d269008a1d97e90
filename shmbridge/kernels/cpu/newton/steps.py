"""Find Newton's step for each factor row, within bounds on its entries."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import Kernel, helper
from shmbridge.tensor import Matrix

LEAST_PIVOT = 1e-12  # is added to a unit diagonal. It keeps a row that its cells do not decide near its place.
FAR_BEYOND = 100  # times the distance to a bound


@Kernel
def bounded_steps(
    steps: Matrix, gradients: Matrix, hessians: Matrix, diagonals: Matrix, lowest: Matrix, highest: Matrix
) -> None:
    """Set each row d of `steps` to lower g·d + d H dᵀ / 2, for `lowest` ≤ d ≤ `highest`. Those bounds include 0.

    H is the row's Hessian with the positive `diagonals` in place of its own. An entry goes to a bound at once if its
    own step, with the others fixed, would go far beyond it. The others go towards their minimum, and each bound on the
    way holds one more of them.
    """
    rank = steps.shape[1]
    system = np.empty((rank, rank))
    factor = np.empty((rank, rank))
    free = np.empty(rank, np.uint64)
    is_free = np.empty(rank, np.bool_)
    scales = np.empty(rank)
    move = np.empty(rank)
    for i in range(len(steps)):
        for r in range(rank):
            scales[r] = 1 / math.sqrt(diagonals[i, r])
            room = lowest[i, r] if gradients[i, r] > 0 else highest[i, r]
            is_free[r] = abs(gradients[i, r]) <= FAR_BEYOND * diagonals[i, r] * abs(room)
            steps[i, r] = 0 if is_free[r] else room
        for r in range(rank):
            for s in range(rank):
                system[r, s] = hessians[i, r, s] * scales[r] * scales[s]
            system[r, r] = 1

        for _ in range(rank):
            count = 0
            for r in range(rank):
                if is_free[r]:
                    slope = gradients[i, r] * scales[r]
                    for s in range(rank):
                        slope += system[r, s] * steps[i, s] / scales[s]
                    free[count] = r
                    move[count] = -slope
                    count += 1
            _solve(factor, system, free, count, move)

            share = 1.0  # of the move, at which the first entry meets its bound
            blocked = -1
            for j in range(count):
                r = free[j]
                move[j] *= scales[r]
                room = (lowest[i, r] if move[j] < 0 else highest[i, r]) - steps[i, r]
                if abs(room) < share * abs(move[j]):
                    share = abs(room / move[j])
                    blocked = j
            for j in range(count):
                steps[i, free[j]] += share * move[j]
            if blocked < 0:
                break
            r = free[blocked]
            steps[i, r] = lowest[i, r] if move[blocked] < 0 else highest[i, r]
            is_free[r] = False


@helper
def _solve(factor: Matrix, system: Matrix, free: NDArray[Any], count: int, side: Matrix) -> None:
    """Replace the `side` by the solution of the `system` in its first `count` `free` rows and columns, by Cholesky.

    The diagonal of the `factor` holds inverses.
    """
    for j in range(count):
        for k in range(j):
            entry = system[free[j], free[k]]
            for n in range(k):
                entry -= factor[j, n] * factor[k, n]
            factor[j, k] = entry * factor[k, k]
        pivot = 1 + LEAST_PIVOT
        for n in range(j):
            pivot -= factor[j, n] * factor[j, n]
            side[j] -= factor[j, n] * side[n]
        factor[j, j] = 1 / math.sqrt(pivot) if pivot > LEAST_PIVOT / 2 else 0  # or the entry stays
        side[j] *= factor[j, j]
    for j in range(count - 1, -1, -1):
        side[j] *= factor[j, j]
        for n in range(j):
            side[n] -= factor[j, n] * side[j]
