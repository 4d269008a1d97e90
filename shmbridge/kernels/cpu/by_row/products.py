"""Sum products of factor rows over a list of cells, row by row, as a fit with missing cells needs.

For one mode, the cells of its row i are ``cells[starts[i] : starts[i + 1]]``. A cell is given by its rows of the stack
in the other modes, and p is the elementwise product of those rows. If the cells are WEIGHTED, each one's terms are
multiplied by its element of `cell_weights`, which may be negative. Otherwise that array is not read.

The *moments* of some cells are a matrix of (columns + 1) x columns. Its upper triangle is the sum of p pᵀ. Its last row
is the sum of the expected squares of p, which exceed the diagonal if the factors' entries have variances.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.basics.rows import as_row, in_block, lane_sum, prefetch, rows, width_of
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.cpu.basics.tiles import CHUNK, WIDEST_TILE, add_to_gram
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS

COLUMNS: int = constant()
OTHERS: int = constant()  # the number of other modes
LOOKAHEAD: int = constant()  # cells between the prefetch of their rows and their use
SPREADS: bool = constant()  # the factors' entries have variances
WEIGHTED: bool = constant()
TERM: int = constant()  # what `sum_products` sums: one of the three below, where m is the model's value at the cell

PLAIN = 0  # p
TIMES_MODEL = 1  # m p
OVER_CHANCE = 2  # p / (1 - exp(-m)), whose divisor is the chance that a Poisson count of rate m is not zero

CHUNK_ROWS = 2 * CHUNK  # the p of so many cells, and below them the same times their weights

CellRows = NDArray[np.unsignedinteger[Any]]  # cells x other modes


@Kernel
def count_cells(counts: Indices, coords: NDArray[Any], mode: int, shift: int, span: tuple[int, int]) -> None:
    """Add 1 to ``counts[shift + i]`` for each entry in `span`, where i is its index in `mode`."""
    for n in range(span[0], span[1]):
        counts[np.uint64(index_at(coords, mode, n) + shift)] += 1


@Kernel
def place_cells(
    cells: CellRows,
    cell_weights: Matrix,
    places: Indices,
    coords: NDArray[Any],
    entry_weights: Matrix,
    mode: int,
    shift: int,
    shifts: Indices,
    span: tuple[int, int],
) -> None:
    """Sort the entries in `span` into `cells` by their index i in `mode`, as the second pass of a counting sort.

    ``places[shift + i]`` is where the next cell of that index goes, and is advanced. Any `entry_weights`, one for
    each entry in `span`, go into `cell_weights` in the same order.
    """
    for n in range(span[0], span[1]):
        row = np.uint64(index_at(coords, mode, n) + shift)
        for k in range(cells.shape[1]):
            other = k + 1 if k >= mode else k
            cells[np.uint64(places[row]), k] = index_at(coords, other, n) + shifts[np.uint64(other)]
        if entry_weights.size:
            cell_weights[np.uint64(places[row])] = entry_weights[np.uint64(n - span[0])]
        places[row] += 1


@Kernel
def sum_products(
    out: Matrix,
    stack: Rows,
    first_row: int,
    cells: CellRows,
    cell_weights: Matrix,
    starts: Indices,
    span: tuple[int, int],
    weights: Matrix,
) -> float:
    """Set ``out[i]`` to the sum of TERM over the cells of row i, for each i in `span`.

    The mode's row 0 is the stack's `first_row`, and the model's components have the `weights`. With OVER_CHANCE, return
    the sum of ``m + log(1 - exp(-m) + EPS)``, which is the part of the zero-truncated Poisson loss that has no datum in
    it. Otherwise return 0.
    """
    factors = rows(stack, COLUMNS, COLUMNS, 0)
    out_rows = rows(out, COLUMNS, COLUMNS, 0)
    loss = 0.0
    for i in range(span[0], span[1]):
        own_row = rows(weights, COLUMNS, COLUMNS, 0)[0] * factors[first_row + i]
        row_sum = as_row(out_rows, 0.0)
        for n in range(starts[np.uint64(i)], starts[np.uint64(i + 1)]):
            term = as_row(out_rows, 1.0)
            for k in range(OTHERS):
                if LOOKAHEAD:
                    prefetch(factors, index_at(cells, min(n + LOOKAHEAD, len(cells) - 1), k))
                term *= factors[index_at(cells, n, k)]
            cell_weight = cell_weights[np.uint64(n)] if WEIGHTED else 1.0
            if TERM == TIMES_MODEL:
                term *= lane_sum(term * own_row)
            elif TERM == OVER_CHANCE:
                rate = lane_sum(term * own_row)
                chance = max(-math.expm1(-rate), MASS_GUARD)
                loss += cell_weight * (rate + math.log(chance + EPS))
                term *= 1 / chance
            row_sum += cell_weight * term
        out_rows[i] = row_sum
    return loss


@Kernel
def sum_moments(
    out: Matrix, stack: Rows, variances: Matrix, cells: CellRows, cell_weights: Matrix, starts: Indices, listed: Indices
) -> None:
    """Set ``out[j]`` to the moments of the cells of row ``listed[j]``, flat. `variances` is shaped like the stack."""
    columns = stack.shape[1]
    chunk = np.empty(CHUNK_ROWS * columns)
    for j in range(listed.size):
        moments = out[j]
        for t in range(moments.size):
            moments[np.uint64(t)] = 0.0
        span = starts[listed[j]], starts[listed[j] + 1]
        add_moments(moments, chunk, stack, variances, cells, cell_weights, span, (OTHERS, LOOKAHEAD, SPREADS, WEIGHTED))


@helper
def add_moments(
    moments: Matrix,
    chunk: Matrix,
    stack: Rows,
    variances: Matrix,
    cells: CellRows,
    cell_weights: Matrix,
    span: tuple[int, int],
    constants: Any,
) -> None:
    """Add the moments of the `cells` in `span` to the flat matrix `moments`.

    `chunk` is flat scratch space for CHUNK_ROWS. `constants` passes on the kernel's own, which a helper cannot see.
    The tiles' width is chosen at run time, so that one variant of a large kernel serves all ranks.
    """
    columns = stack.shape[1]
    matrices = chunk, stack, variances
    if columns % WIDEST_TILE == 0:
        _add_in_tiles(rows(moments, columns, WIDEST_TILE, 0), matrices, cells, cell_weights, span, constants)
    elif columns % 8 == 0:
        _add_in_tiles(rows(moments, columns, 8, 0), matrices, cells, cell_weights, span, constants)
    else:
        _add_in_tiles(rows(moments, columns, 4, 0), matrices, cells, cell_weights, span, constants)


@helper
def _add_in_tiles(
    moments: Any, matrices: Any, cells: CellRows, cell_weights: Matrix, span: tuple[int, int], constants: Any
) -> None:
    """Do as `add_moments`, in blocks as wide as the view `moments`. `matrices` has its next three arguments."""
    chunk, stack, stack_variances = matrices
    start, stop = span
    others, lookahead, has_variances, is_weighted = constants
    columns = stack.shape[1]
    width = width_of(moments)
    times_weights = chunk[CHUNK * columns :] if is_weighted else chunk
    chunk_view = rows(chunk, columns, width, 0)
    for first in range(start, stop, CHUNK):
        count = min(CHUNK, stop - first)
        for block in range(columns // width):
            products = in_block(chunk_view, block)
            factors = rows(stack, columns, width, block)
            variances = rows(stack_variances, columns, width, block)
            square_sums = as_row(products, 0.0)
            for j in range(count):
                product = expected_square = as_row(products, 1.0)
                for k in range(others):
                    if lookahead:
                        later = index_at(cells, min(first + j + lookahead, len(cells) - 1), k)
                        prefetch(factors, later)
                        if has_variances:
                            prefetch(variances, later)
                    i = index_at(cells, first + j, k)
                    mean = as_row(products, factors[i])
                    product *= mean
                    expected_square *= mean * mean + variances[i] if has_variances else mean * mean
                products[j] = product
                if is_weighted:
                    weight = cell_weights[np.uint64(first + j)]
                    products[CHUNK + j] = weight * product
                    expected_square *= weight
                square_sums += expected_square
            in_block(moments, block)[columns] += square_sums
        for block in range(columns // width):
            height = (block + 1) * width  # down to the diagonal
            add_to_gram(in_block(moments, block), times_weights, in_block(chunk_view, block), columns, count, height)
