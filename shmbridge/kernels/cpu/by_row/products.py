"""Sums over listed cells, row by row, of the other modes' factor rows: what a fit with missing cells divides by.

The cells of a mode's row i are ``cells[starts[i] : starts[i + 1]]``. Each has its rows of the stack in the other modes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.rows import beside, filled, prefetch, rows, total
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.cpu.tiles import CHUNK, add_to_gram
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS

COLUMNS: int = constant()
WIDTH: int = constant()
OTHERS: int = constant()  # modes
LOOKAHEAD: int = constant()  # cells, whose rows are prefetched
TERM: int = constant()
SPREADS: bool = constant()

PLAIN, TIMES_MODEL, OVER_CHANCE = range(3)

CellRows = NDArray[np.unsignedinteger[Any]]


@Kernel
def count_cells(counts: Indices, coords: NDArray[Any], mode: int, shift: int, span: tuple[int, int]) -> None:
    for n in range(span[0], span[1]):
        counts[np.uint64(index(coords, mode, n) + shift)] += 1


@Kernel
def place_cells(
    cells: CellRows,
    places: Indices,
    coords: NDArray[Any],
    mode: int,
    shift: int,
    shifts: Indices,
    span: tuple[int, int],
) -> None:
    """Each goes to its row's next place. `shift` leads to that row, and `shifts` to rows of the stack."""
    for n in range(span[0], span[1]):
        row = np.uint64(index(coords, mode, n) + shift)
        for k in range(cells.shape[1]):
            other = k + (k >= mode)
            cells[np.uint64(places[row]), k] = index(coords, other, n) + shifts[np.uint64(other)]
        places[row] += 1


@Kernel
def sum_products(
    out: Matrix, stack: Rows, first: int, cells: CellRows, starts: Indices, span: tuple[int, int], weights: Matrix
) -> float:
    """Set each row in `span` to the sum of p, the product of a cell's other rows. Row 0 is the stack's `first`.

    With m the value of the model that has these `weights`, TIMES_MODEL sums m p. OVER_CHANCE divides p by the chance
    that a count of rate m is not zero, and returns the sum of ``m + log(that chance + ε)``.
    """
    factors, sums, truncated = rows(stack, COLUMNS, COLUMNS, 0), rows(out, COLUMNS, COLUMNS, 0), 0.0
    for i in range(span[0], span[1]):
        own, added = rows(weights, COLUMNS, COLUMNS, 0)[0] * factors[first + i], filled(sums, 0.0)
        for n in range(starts[np.uint64(i)], starts[np.uint64(i + 1)]):
            row = filled(sums, 1.0)
            for k in range(OTHERS):
                if LOOKAHEAD:
                    prefetch(factors, index(cells, min(n + LOOKAHEAD, len(cells) - 1), k))
                row *= factors[index(cells, n, k)]
            if TERM == TIMES_MODEL:
                row *= total(row * own)
            elif TERM == OVER_CHANCE:
                rate = total(row * own)
                chance = max(-math.expm1(-rate), 1e-290)
                truncated += rate + math.log(chance + EPS)
                row *= 1 / chance
            added += row
        sums[i] = added
    return truncated


@Kernel
def sum_moments(out: Matrix, stack: Rows, variances: Matrix, cells: CellRows, starts: Indices, listed: Indices) -> None:
    """``out[j]`` becomes the moments of row ``listed[j]``, as `add_moments` has them."""
    held = np.empty(CHUNK * COLUMNS)
    views = rows(held, COLUMNS, WIDTH, 0), rows(stack, COLUMNS, WIDTH, 0), rows(variances, COLUMNS, WIDTH, 0)
    for j, i in enumerate(listed):
        out[j] = 0
        sizes = COLUMNS, WIDTH, OTHERS, LOOKAHEAD, SPREADS
        add_moments(rows(out[j], COLUMNS, WIDTH, 0), held, views, cells, starts[i], starts[i + 1], sizes)


@helper
def add_moments(moments: Any, held: Matrix, views: Any, cells: CellRows, start: int, stop: int, sizes: Any) -> None:
    """Add each cell's p pᵀ to the upper triangle of `moments`, and to the row below it the expected squares of p.

    `views` are the first blocks of `held`, which has room for CHUNK rows, of the stack, and of its variances.
    """
    columns, width, others, lookahead, has_variances = sizes
    for first in range(start, stop, CHUNK):
        count = min(CHUNK, stop - first)
        for block in range(columns // width):
            products, factors, variances = beside(views[0], block), beside(views[1], block), beside(views[2], block)
            squares = filled(products, 0.0)
            for j in range(count):
                row = square = filled(products, 1.0)
                for k in range(others):
                    if lookahead:
                        later = index(cells, min(first + j + lookahead, len(cells) - 1), k)
                        prefetch(factors, later)
                        if has_variances:
                            prefetch(variances, later)
                    i = index(cells, first + j, k)
                    mean = filled(products, factors[i])
                    row *= mean
                    square *= mean * mean + variances[i] if has_variances else mean * mean
                products[j] = row
                squares += square
            beside(moments, block)[columns] += squares
        for block in range(columns // width):
            add_to_gram(beside(moments, block), held, beside(views[0], block), columns, count, (block + 1) * width)
