"""Conjugate gradients on CP's Gauss-Newton system, in a space whose size depends only on the rank.

With A a mode's factor, g its gradient and P the inverse of its diagonal block, the system maps ``c g P + A X`` to
``c g + A Y``. So every residual and direction is one number and an R x R matrix for each mode, however long that is.
"""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.rows import rows, total
from shmbridge.kernels.cpu.tiles import tile
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()

WORKING_STACKS = 8


@Kernel
def solve_step(work: Matrix, given: Matrix, couplings: Matrix, sizes: Matrix, rounds: int, goal: float) -> float:
    """Returns c, and leaves X in ``work[0]``, for the step ``c g P + A X``. `work` is zero.

    Matrices are flat, and padded to COLUMNS. `given` has each mode's AᵀA, then its P, its Aᵀg and its AᵀgP.
    ``couplings[n, k]`` is the product of the Gram matrices but those two, and zero if n = k. ``sizes[0]`` is the inner
    product of g and gP. It stops when that of the residual has fallen to `goal` of it.
    """
    grams, inverses, projected, preconditioned, size = given[0], given[1], given[2], given[3], sizes[0]
    modes, length = grams.shape
    solution, residual, scaled, seen = work[0], work[1], work[2], work[3]  # `seen` is Aᵀ times the scaled residual
    direction, own_image, crossed, image = work[4], work[5], work[6], work[7]  # `crossed` is Aᵀ times the direction
    in_residual, in_direction, in_solution, last = 1.0, 0.0, 0.0, np.inf  # the multiples of g or gP
    for _ in range(rounds):
        for n in range(modes):
            for block in range(COLUMNS // WIDTH):
                own = rows(scaled[n], COLUMNS, WIDTH, block)
                _multiply(own, residual[n], rows(inverses[n], COLUMNS, WIDTH, block), COLUMNS)
                _multiply(rows(seen[n], COLUMNS, WIDTH, block), grams[n], own, COLUMNS)
        remaining = in_residual * (in_residual * size + 2 * _dot(projected, scaled)) + _dot(residual, seen)
        if not remaining > goal * size:
            break
        kept, last = remaining / last, remaining
        in_direction = in_residual + kept * in_direction
        for n in range(modes):
            for i in range(length):
                direction[n, i] = scaled[n, i] + kept * direction[n, i]
                image[n, i] = own_image[n, i] = residual[n, i] + kept * own_image[n, i]
                crossed[n, i] = seen[n, i] + in_residual * preconditioned[n, i] + kept * crossed[n, i]
        for k in range(modes):
            for r in range(COLUMNS):
                for s in range(COLUMNS):
                    seen[k, r * COLUMNS + s] = crossed[k, s * COLUMNS + r]
            for n in range(modes):
                for i in range(length):
                    image[n, i] += couplings[n, k, i] * seen[k, i]
        curvature = in_direction * (in_direction * size + _dot(projected, direction)) + _dot(crossed, image)
        if not curvature > 0:  # by rounding
            break
        step = remaining / curvature
        in_solution, in_residual = in_solution + step * in_direction, in_residual - step * in_direction
        for n in range(modes):
            for i in range(length):
                solution[n, i] += step * direction[n, i]
                residual[n, i] -= step * image[n, i]
    return in_solution


@helper
def _multiply(out: Any, left: Matrix, right: Any, order: int) -> None:
    for r in range(0, order, 4):
        out[r], out[r + 1], out[r + 2], out[r + 3] = tile(left, r * order, order, 1, right, order)


@helper
def _dot(a: Matrix, b: Matrix) -> Any:
    """Their size is a multiple of 16."""
    left, right = rows(a, 16, 16, 0), rows(b, 16, 16, 0)
    sums = left[0] * right[0]
    for i in range(1, a.size // 16):
        sums += left[i] * right[i]
    return total(sums)
