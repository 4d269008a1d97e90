"""Improve each factor row by conjugate gradients, where its system is a shared matrix less a sum over listed cells.

No row's matrix is ever formed. So a step costs R² for a row and R for each of its cells, where a solve costs R³ and R².
`products.py` says how the cells are given.
"""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.cpu.by_row.products import CellRows
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
OTHERS: int = constant()  # the number of other modes
LOOKAHEAD: int = constant()  # cells between the prefetch of their rows and their use

STEPS = 2


@Kernel
def improve_rows(
    stack: Rows,
    first_row: int,
    sums: Rows,
    cells: CellRows,
    cell_weights: Matrix,
    starts: Indices,
    at_present: Rows,
    inverse: Rows,
    listed: Indices,
) -> tuple[float, float]:
    """Move each of the `listed` rows a by STEPS of conjugate gradients. Row 0 is the stack's `first_row`.

    With C = Σ w p pᵀ over the row's cells and b its MTTKRP, which is drained from `sums`, the move d should solve

        d (A - C) = b - a (B - C)

    B is `at_present`. A is given by its `inverse`, which is also the preconditioner. Both have rows like the stack.
    Return the sums of a · b and of a C aᵀ over the new rows.
    """
    factors = rows(stack, COLUMNS, COLUMNS, 0)
    sum_rows = rows(sums, COLUMNS, COLUMNS, 0)
    entries = np.empty(COLUMNS, stack.dtype)
    in_memory = rows(entries, COLUMNS, COLUMNS, 0)
    inner = listed_squares = 0.0
    for i in listed:
        own_cells = factors, cells, cell_weights, starts[i], starts[i + 1], OTHERS, LOOKAHEAD
        b = drain(sum_rows, sums.shape, i)
        a = factors[first_row + i]
        a_times_c = _times_cells(a, own_cells)
        in_memory[0] = a
        residual = b + a_times_c - _times_matrix(entries, rows(at_present, COLUMNS, COLUMNS, 0), len(at_present))
        direction = direction_times_a = as_row(factors, 0.0)
        last_size = np.inf
        for _ in range(STEPS):
            in_memory[0] = residual
            preconditioned = _times_matrix(entries, rows(inverse, COLUMNS, COLUMNS, 0), len(inverse))
            size = lane_sum(preconditioned * residual)
            direction = preconditioned + size / last_size * direction
            direction_times_a = residual + size / last_size * direction_times_a
            direction_times_c = _times_cells(direction, own_cells)
            curvature = lane_sum(direction * (direction_times_a - direction_times_c))
            if not (size > 0 and curvature > 0):
                break
            length = size / curvature
            a += length * direction
            a_times_c += length * direction_times_c
            residual -= length * (direction_times_a - direction_times_c)
            last_size = size
        factors[first_row + i] = a
        inner += lane_sum(a * b)
        listed_squares += lane_sum(a * a_times_c)
    return inner, listed_squares


@helper
def _times_matrix(entries: Rows, matrix: Any, rank: int) -> Any:
    """Return the vector of the first `rank` `entries` times so many rows of the view `matrix`."""
    product = as_row(matrix, 0.0)
    for r in range(rank):
        product += entries[r] * matrix[r]
    return product


@helper
def _times_cells(vector: Any, own_cells: Any) -> Any:
    """Return Σ w (p · `vector`) p over a row's cells."""
    factors, cells, weights, start, stop, others, lookahead = own_cells
    product = as_row(factors, 0.0)
    for n in range(start, stop):
        p = as_row(factors, 1.0)
        for k in range(others):
            if lookahead:
                prefetch(factors, index_at(cells, min(n + lookahead, len(cells) - 1), k))
            p *= factors[index_at(cells, n, k)]
        product += weights[np.uint64(n)] * lane_sum(p * vector) * p
    return product
