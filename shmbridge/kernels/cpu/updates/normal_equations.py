"""Solve CP's Gauss-Newton system by conjugate gradients, in a space whose size depends only on the rank R.

Let A be a mode's factor, g its part of the right-hand side, and P the inverse of the system's R x R diagonal block for
that mode, which is the preconditioner. The system maps a vector whose parts have the form ``c g P + A X`` to one whose
parts have the form ``c g + A Y``, with the same number c in all modes. So each direction and each residual is known by
one number, and by an R x R matrix for each mode, however long the modes are.
"""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.rows import lane_sum, rows
from shmbridge.kernels.cpu.basics.tiles import TILE_ROWS, product_tile
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()

WORKING_STACKS = 8  # the length of `work`
_DOT_LANES = 16  # this divides the size of every padded square matrix


@Kernel
def solve_step(work: Matrix, given: Matrix, couplings: Matrix, sizes: Matrix, rounds: int, goal: float) -> float:
    """Find the step ``c g P + A X`` by preconditioned conjugate gradients. Return c, and leave X in ``work[0]``.

    Every R x R matrix is padded to COLUMNS x COLUMNS and is flat. A stack has one such matrix for each mode.

    - `work` has `WORKING_STACKS` stacks, and comes in as zeros.
    - `given` has four stacks: AᵀA, P, Aᵀg and AᵀgP.
    - ``couplings[n, k]`` is the elementwise product of the Gram matrices of all modes but n and k, or 0 if n = k.
    - ``sizes[0]`` is ⟨g, g P⟩, summed over the modes.

    The iteration stops after so many `rounds`, or when ⟨r, r P⟩ ≤ `goal` ⟨g, g P⟩ for the residual r.
    """
    grams = given[0]
    inverses = given[1]
    projected_g = given[2]
    projected_gp = given[3]
    first_norm = sizes[0]
    modes, length = grams.shape

    # The residual is r = c_residual g + A `residual`, and the direction is d = c_direction g P + A `direction`.
    c_solution = 0.0
    c_residual = 1.0
    c_direction = 0.0
    solution = work[0]
    residual = work[1]
    preconditioned = work[2]  # `residual` times P
    projected = work[3]  # AᵀA times `preconditioned`; later in a round, scratch space
    direction = work[4]
    diagonal_image = work[5]  # the Y to which the diagonal blocks alone map d
    projected_direction = work[6]  # Aᵀd
    image = work[7]  # the Y to which the whole system maps d
    last_norm = np.inf

    for _ in range(rounds):
        # Precondition the residual, and find its squared norm ⟨r, r P⟩.
        for n in range(modes):
            for block in range(COLUMNS // WIDTH):
                columns = rows(preconditioned[n], COLUMNS, WIDTH, block)
                _multiply(columns, residual[n], rows(inverses[n], COLUMNS, WIDTH, block), COLUMNS)
                _multiply(rows(projected[n], COLUMNS, WIDTH, block), grams[n], columns, COLUMNS)
        with_g = c_residual * (c_residual * first_norm + 2 * _dot(projected_g, preconditioned))
        norm = with_g + _dot(residual, projected)
        if not norm > goal * first_norm:
            break

        # The new direction is d = r P + β d.
        beta = norm / last_norm
        last_norm = norm
        c_direction = c_residual + beta * c_direction
        for n in range(modes):
            for i in range(length):
                direction[n, i] = preconditioned[n, i] + beta * direction[n, i]
                image[n, i] = diagonal_image[n, i] = residual[n, i] + beta * diagonal_image[n, i]
                of_residual = projected[n, i] + c_residual * projected_gp[n, i]  # Aᵀ r P
                projected_direction[n, i] = of_residual + beta * projected_direction[n, i]

        # The block (n, k) of the system adds couplings[n, k] times the transpose of mode k's Aᵀd, elementwise.
        transposed = projected
        for k in range(modes):
            for r in range(COLUMNS):
                for s in range(COLUMNS):
                    transposed[k, r * COLUMNS + s] = projected_direction[k, s * COLUMNS + r]
            for n in range(modes):
                for i in range(length):
                    image[n, i] += couplings[n, k, i] * transposed[k, i]

        # Go to the minimum along d. The curvature is the inner product of d with its image.
        with_g = c_direction * (c_direction * first_norm + _dot(projected_g, direction))
        curvature = with_g + _dot(projected_direction, image)
        if not curvature > 0:  # only by rounding
            break
        alpha = norm / curvature
        c_solution += alpha * c_direction
        c_residual -= alpha * c_direction
        for n in range(modes):
            for i in range(length):
                solution[n, i] += alpha * direction[n, i]
                residual[n, i] -= alpha * image[n, i]
    return c_solution


@helper
def _multiply(out: Any, left: Matrix, right: Any, size: int) -> None:
    """Set the view `out` to the flat `size` x `size` matrix `left` times the view `right`."""
    for r in range(0, size, TILE_ROWS):
        out[r], out[r + 1], out[r + 2], out[r + 3] = product_tile(left, r * size, size, 1, right, size)


@helper
def _dot(a: Matrix, b: Matrix) -> Any:
    """Return the sum of the elementwise product of two stacks."""
    left = rows(a, _DOT_LANES, _DOT_LANES, 0)
    right = rows(b, _DOT_LANES, _DOT_LANES, 0)
    sums = left[0] * right[0]
    for i in range(1, a.size // _DOT_LANES):
        sums += left[i] * right[i]
    return lane_sum(sums)
