"""Solve CP's Gauss-Newton system by conjugate gradients, in a space whose size depends only on the rank R.

Let A be a mode's factor, g its part of the right-hand side, and P the inverse of the system's R x R diagonal block for
that mode, which is the preconditioner. The system maps a vector whose parts have the form ``c g P + A X`` to one whose
parts have the form ``c g + A Y``, with the same number c in all modes. So each direction and each residual is known by
one number, and by an R x R matrix for each mode, however long the modes are.
"""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.rows import lane_sum, rows, shifted, width_of
from shmbridge.kernels.cpu.basics.tiles import TILE_ROWS, product_tile
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix

WIDTH: int = constant()

WORKING_STACKS = 8  # the length of `work`
_PIECE = 16  # elements of a stack that are taken at a time; this divides the size of every padded square matrix

# These are the places, in `work` and in `given`, of the stacks that are multiplied as matrices.
_RESIDUAL = 1
_PRECONDITIONED = 2
_PROJECTED = 3
_GRAMS = 0
_INVERSES = 1


@Kernel
def solve_step(work: Matrix, given: Matrix, couplings: Matrix, sizes: Matrix, rounds: int, goal: float) -> float:
    """Find the step ``c g P + A X`` by preconditioned conjugate gradients. Return c, and leave X in ``work[0]``.

    Every R x R matrix is padded to whole blocks, and is flat. A stack has one such matrix for each mode.

    - `work` has `WORKING_STACKS` stacks, and comes in as zeros.
    - `given` has four stacks: AᵀA, P, Aᵀg and AᵀgP.
    - ``couplings[n, k]`` is the elementwise product of the Gram matrices of all modes but n and k, or 0 if n = k.
    - ``sizes[0]`` is ⟨g, g P⟩, summed over the modes.

    The iteration stops after so many `rounds`, or when ⟨r, r P⟩ ≤ `goal` ⟨g, g P⟩ for the residual r.
    """
    modes = given.shape[1]
    length = given.shape[2]
    columns = round(math.sqrt(length))
    pieces = length // _PIECE  # of a matrix
    size = modes * pieces  # of a stack
    tile = rows(work, columns, WIDTH, 0)  # this only takes WIDTH to `_multiply`
    first_norm = sizes[0]
    projected_g = shifted(rows(given, _PIECE, _PIECE, 0), 2 * size)
    projected_gp = shifted(projected_g, size)
    coupling_pieces = rows(couplings, _PIECE, _PIECE, 0)

    # The residual is r = c_residual g + A `residual`, and the direction is d = c_direction g P + A `direction`.
    c_solution = 0.0
    c_residual = 1.0
    c_direction = 0.0
    solution = rows(work, _PIECE, _PIECE, 0)
    residual = shifted(solution, size)
    preconditioned = shifted(residual, size)  # `residual` times P
    projected = shifted(preconditioned, size)  # AᵀA times `preconditioned`; later in a round, scratch space
    direction = shifted(projected, size)
    diagonal_image = shifted(direction, size)  # the Y to which the diagonal blocks alone map d
    projected_direction = shifted(diagonal_image, size)  # Aᵀd
    image = shifted(projected_direction, size)  # the Y to which the whole system maps d
    last_norm = np.inf

    for _ in range(rounds):
        # Precondition the residual, and find its squared norm ⟨r, r P⟩.
        for n in range(modes):
            _multiply(work[_PRECONDITIONED, n], work[_RESIDUAL, n], given[_INVERSES, n], columns, tile)
            _multiply(work[_PROJECTED, n], given[_GRAMS, n], work[_PRECONDITIONED, n], columns, tile)
        with_g = c_residual * (c_residual * first_norm + 2 * _dot(projected_g, preconditioned, size))
        norm = with_g + _dot(residual, projected, size)
        if not norm > goal * first_norm:
            break

        # The new direction is d = r P + β d.
        beta = norm / last_norm
        last_norm = norm
        c_direction = c_residual + beta * c_direction
        for i in range(size):
            direction[i] = preconditioned[i] + beta * direction[i]
            image[i] = diagonal_image[i] = residual[i] + beta * diagonal_image[i]
            of_residual = projected[i] + c_residual * projected_gp[i]  # Aᵀ r P
            projected_direction[i] = of_residual + beta * projected_direction[i]

        # The block (n, k) of the system adds couplings[n, k] times the transpose of mode k's Aᵀd, elementwise.
        transposed = projected  # of one mode. In it and in Aᵀd, a lane beyond a piece is one of the pieces after it.
        for k in range(modes):
            for r in range(columns):
                for s in range(columns):
                    transposed[0, r * columns + s] = projected_direction[k * pieces, s * columns + r]
            for n in range(modes):
                for i in range(pieces):
                    image[n * pieces + i] += coupling_pieces[n * size + k * pieces + i] * transposed[i]

        # Go to the minimum along d. The curvature is the inner product of d with its image.
        with_g = c_direction * (c_direction * first_norm + _dot(projected_g, direction, size))
        curvature = with_g + _dot(projected_direction, image, size)
        if not curvature > 0:  # only by rounding
            break
        alpha = norm / curvature
        c_solution += alpha * c_direction
        c_residual -= alpha * c_direction
        for i in range(size):
            solution[i] += alpha * direction[i]
            residual[i] -= alpha * image[i]
    return c_solution


@helper
def _multiply(out: Matrix, left: Matrix, right: Matrix, size: int, tile: Any) -> None:
    """Set `out` to `left` times `right`, which are flat and `size` x `size`, in blocks as wide as the view `tile`."""
    width = width_of(tile)
    for block in range(size // width):
        product = rows(out, size, width, block)
        factor = rows(right, size, width, block)
        for r in range(0, size, TILE_ROWS):
            new_rows = product_tile(left, r * size, size, 1, factor, size)
            product[r], product[r + 1], product[r + 2], product[r + 3] = new_rows


@helper
def _dot(left: Any, right: Any, size: int) -> Any:
    """Return the sum of the elementwise product of two stacks, which are views of `size` pieces."""
    sums = left[0] * right[0]
    for i in range(1, size):
        sums += left[i] * right[i]
    return lane_sum(sums)
