"""Pass once over a sparse part's entries, beside a finished least-squares model.

The values x are the part's times `scale`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows, shifted
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.runtime.compiler import Kernel, constant

COLUMNS: int = constant()
WIDTH: int = constant()
LOOKAHEAD: int = constant()  # entries between a prefetch and its use, or 0 if the stack stays in the cache


@Kernel
def add_squares(
    squares: NDArray[np.float64],
    by_row: NDArray[np.float64],
    by_component: Rows,
    stack: Rows,
    coords: NDArray[Any],
    values: NDArray[Any],
    weights: NDArray[np.float64],
    shifts: tuple[int, ...],
    start: int,
    scale: float,
) -> None:
    """Set ``squares[i]`` to (x - m)² at the entry ``start + i``, where m is the model's value, and add to two sums.

    Each of the entry's rows of `by_row` gets w ((x - m)² - m²), which is what it adds to the square of a zero there.
    `by_component` gets w x m_r. The `weights` w are laid out like the `squares`, and are empty if all are 1.
    """
    for block in range(COLUMNS // WIDTH):
        factors = rows(stack, COLUMNS, WIDTH, block)
        total = as_row(factors, 0.0)
        for i in range(squares.size):
            product = as_row(factors, 1.0)
            for k in range(len(shifts)):
                if LOOKAHEAD:
                    later = start + min(i + LOOKAHEAD, squares.size - 1)
                    prefetch(factors, shifts[k] + index_at(coords, k, later))
                product *= shifted(factors, shifts[k])[index_at(coords, k, start + i)]
            x = scale * values[np.uint64(start + i)]
            weighted = x * weights[np.uint64(i)] if weights.size else x
            total += product * weighted
            m = lane_sum(product) + (squares[np.uint64(i)] if block else 0.0)
            if block + 1 < COLUMNS // WIDTH:  # m waits here for the other blocks' components
                squares[np.uint64(i)] = m
                continue
            squares[np.uint64(i)] = (x - m) * (x - m)
            for k in range(len(shifts)):
                by_row[np.uint64(shifts[k] + index_at(coords, k, start + i))] += weighted * (x - 2 * m)
        rows(by_component, COLUMNS, WIDTH, block)[0] += total


@Kernel
def multiply_matrices(
    products: Rows,
    firsts: NDArray[np.int64],
    stack: Rows,
    coords: NDArray[Any],
    values: NDArray[Any],
    modes: tuple[int, ...],
    shifts: tuple[int, ...],
    span: tuple[int, int],
    scale: float,
) -> tuple[int, int]:
    """Multiply each of the part's matrices by the factors of the last two `modes`: ``product = Σ x b cᵀ``.

    A *matrix* is a stretch of entries that differ only in those two modes, in which an entry has the rows b and c.
    Sorted entries make the fewest. The `products` are matrices x rank x COLUMNS, and `firsts` gets the position of each
    matrix's first entry. The `shifts` are in the order of the `modes`.

    Return how many matrices were taken from the `span` until `products` was full, and the position after them.
    """
    last = len(modes) - 1
    rank = products.shape[1]
    count = position = 0
    for block in range(COLUMNS // WIDTH):
        factors = rows(stack, COLUMNS, WIDTH, block)
        inner_rows = shifted(factors, shifts[last])
        count = 0
        position = span[0]
        while position < span[1] and count < len(products):
            product = shifted(rows(products, COLUMNS, WIDTH, block), count * rank)
            for r in range(rank):
                product[r] = as_row(product, 0.0)
            firsts[np.uint64(count)] = position
            count += 1
            fiber_sum = as_row(product, 0.0)
            matrix_ends = False
            while not matrix_ends:
                if LOOKAHEAD:
                    later = min(position + LOOKAHEAD, span[1] - 1)
                    prefetch(inner_rows, index_at(coords, modes[last], later))
                    prefetch(factors, shifts[last - 1] + index_at(coords, modes[last - 1], later))
                fiber_sum += inner_rows[index_at(coords, modes[last], position)] * (scale * values[np.uint64(position)])
                following = min(position + 1, span[1] - 1)
                matrix_ends = following == position
                for k in range(last - 1):
                    matrix_ends |= index_at(coords, modes[k], following) != index_at(coords, modes[k], position)
                fiber = index_at(coords, modes[last - 1], position)
                if matrix_ends or fiber != index_at(coords, modes[last - 1], following):
                    for r in range(rank):
                        product[r] += fiber_sum * stack[np.uint64(shifts[last - 1] + fiber), np.uint64(r)]
                    fiber_sum = as_row(product, 0.0)
                position += 1
    return count, position
