"""Sums over listed cells, row by row, of the other modes' factor rows: what a fit with missing cells divides by."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.rows import filled, prefetch, rows
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.losses import EPS
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
LOOKAHEAD: int = constant()  # cells, whose rows are prefetched


@Kernel
def add_products(
    out: Matrix,
    stack: Rows,
    coords: NDArray[Any],
    shifts: tuple[int, ...],
    mode: int,
    outer: int,
    span: tuple[int, int],
    targets: tuple[int, int],
    first_target: int,
    weights: Matrix,
) -> float:
    """For each cell of `span` whose index in `mode` is within `targets`, add the product p of its other rows to `out`.

    That goes to row ``index - first_target``. If `outer` is the rank and not 0, such a row is a matrix, and gets p pᵀ.
    With the `weights` of a model of rates m, each p is divided by the chance that a count there is not zero, and the
    sum of ``m + log(that chance + ε)`` is returned.
    """
    product, truncated = np.empty(COLUMNS), 0.0
    whole_rows, whole_sums = rows(stack, COLUMNS, COLUMNS, 0), rows(out, COLUMNS, COLUMNS, 0)
    for n in range(span[0], span[1]):
        later = min(n + LOOKAHEAD, span[1] - 1)
        if LOOKAHEAD and targets[0] <= index(coords, mode, later) < targets[1]:
            for k in range(len(shifts)):
                if k != mode:
                    prefetch(whole_rows, shifts[k] + index(coords, k, later))
            prefetch(whole_sums, (index(coords, mode, later) - first_target) * (COLUMNS if outer else 1))
        if not targets[0] <= index(coords, mode, n) < targets[1]:
            continue
        target = index(coords, mode, n) - first_target
        for block in range(COLUMNS // WIDTH):
            factors, held = rows(stack, COLUMNS, WIDTH, block), rows(product, COLUMNS, WIDTH, block)
            row = filled(held, 1.0)
            for k in range(len(shifts)):
                if k != mode:
                    row *= factors[shifts[k] + index(coords, k, n)]
            held[0] = row
        if weights.size:
            rate = 0.0
            for r in range(weights.size):
                rate += weights[r] * product[r] * stack[shifts[mode] + index(coords, mode, n), r]
            chance = max(-math.expm1(-rate), 1e-290)
            truncated += rate + math.log(chance + EPS)
            for r in range(COLUMNS):
                product[r] /= chance
        for block in range(COLUMNS // WIDTH):
            sums, row = rows(out, COLUMNS, WIDTH, block), rows(product, COLUMNS, WIDTH, block)[0]
            if not outer:
                sums[target] += row
            for r in range(outer):
                sums[target * COLUMNS + r] += product[np.uint64(r)] * row
    return truncated
