"""Kernels over a list of factor rows. Rows that are not listed cost nothing."""

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.compiler import Kernel, constant
from shmbridge.kernels.cpu.rows import blocks, clip, filled, prefetch, rows, square_root, total
from shmbridge.tensor.model import Matrix

COLUMNS: int = constant()
CHUNK = 32  # rows that stay in the first-level cache between their solve and their Gram matrix

BETA1, BETA2 = 0.9, 0.999
GRADIENT_FLOOR = 1e-150  # keeps an idle row's moments from decaying into slow subnormal numbers
ADAM_EPSILON = 1e-100  # only guards 0 / 0: a larger one would stall data in small units


@Kernel
def solve_rows(factor: Matrix, sums: Matrix, inverse: Matrix, gram: Matrix, listed: NDArray[np.int64]) -> float:
    """Set ``factor[i] = sums[i] @ inverse``, add those rows' Gram matrix to `gram`, and clear ``sums[i]``.

    Returns the inner product of the new rows with their sums.
    """
    zero = filled(0.0, COLUMNS)
    inner = zero
    for first in range(0, listed.size, CHUNK):
        chunk = listed[first : first + CHUNK]
        for block in range(blocks(COLUMNS)):
            solved, right, weights = (
                rows(factor, COLUMNS, block),
                rows(sums, COLUMNS, block),
                rows(inverse, COLUMNS, block),
            )
            for i in listed[first + CHUNK : first + 2 * CHUNK]:
                prefetch(right, i)
                prefetch(solved, i)
            for i in chunk:
                source = sums[np.uint64(i)]
                even = odd = zero  # two chains hide the latency of the additions
                for r in range(0, COLUMNS, 2):
                    even += source[np.uint64(r)] * weights[r]
                    odd += source[np.uint64(r + 1)] * weights[r + 1]
                solved[i] = even + odd
                inner += (even + odd) * right[i]
        for block in range(blocks(COLUMNS)):
            solved, right, products = (
                rows(factor, COLUMNS, block),
                rows(sums, COLUMNS, block),
                rows(gram, COLUMNS, block),
            )
            for r in range(0, COLUMNS, 4):
                a = b = c = d = zero
                for i in chunk:
                    row, source = solved[i], factor[np.uint64(i)]
                    a += source[np.uint64(r)] * row
                    b += source[np.uint64(r + 1)] * row
                    c += source[np.uint64(r + 2)] * row
                    d += source[np.uint64(r + 3)] * row
                products[r] += a
                products[r + 1] += b
                products[r + 2] += c
                products[r + 3] += d
            for i in chunk:
                right[i] = zero
    return float(total(inner))


@Kernel
def add_rows(target: Matrix, source: Matrix, listed: NDArray[np.int64], clear: bool) -> None:
    """``target[listed[j]] += source[j]``; with `clear`, ``=``."""
    for block in range(blocks(COLUMNS)):
        to, of = rows(target, COLUMNS, block), rows(source, COLUMNS, block)
        for j, i in enumerate(listed):
            to[i] = of[j] if clear else to[i] + of[j]


@Kernel
def take_rows(target: Matrix, source: Matrix, listed: NDArray[np.int64], clear: bool) -> None:
    """``target[j] = source[listed[j]]``; with `clear`, the source rows become zero."""
    for block in range(blocks(COLUMNS)):
        to, of = rows(target, COLUMNS, block), rows(source, COLUMNS, block)
        for j, i in enumerate(listed):
            to[j] = of[i]
            if clear:
                of[i] = filled(0.0, COLUMNS)


@Kernel
def adam_step(
    stack: Matrix,
    gradient: Matrix,
    mean: Matrix,
    square: Matrix,
    bounds: Matrix,
    rate: float,
    step: int,
    listed: NDArray[np.int64],
) -> None:
    """Adam's update number `step` (from 1), clipped between the two rows of `bounds`. Clears the gradient."""
    size = rate * np.sqrt(1 - BETA2 ** float(step)) / (1 - BETA1 ** float(step))
    for block in range(blocks(COLUMNS)):
        factors, slopes = rows(stack, COLUMNS, block), rows(gradient, COLUMNS, block)
        means, squares, limits = rows(mean, COLUMNS, block), rows(square, COLUMNS, block), rows(bounds, COLUMNS, block)
        for i in listed:
            slope = slopes[i] + GRADIENT_FLOOR
            m = means[i] = BETA1 * means[i] + (1 - BETA1) * slope
            v = squares[i] = BETA2 * squares[i] + (1 - BETA2) * slope * slope
            factors[i] = clip(factors[i] - size * m / (square_root(v) + ADAM_EPSILON), limits[0], limits[1])
            slopes[i] = filled(0.0, COLUMNS)
