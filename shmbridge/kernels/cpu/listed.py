"""A CP model at a list of cells, in plain loops. One compilation serves every rank and order, so a stream's may vary.

`places` is cells x modes, and holds rows of the `stack` of all factors.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import Kernel, helper

Floats = NDArray[np.float64]
Places = NDArray[np.int64]

EVERY_MODE = -1
TINY = 1e-100  # under the model, so that no ratio overflows


@helper
def _multiply(terms: Floats, stack: Floats, places: Places, cell: int, but: int) -> None:
    """Each component's product over the modes, `but` for one. There are at least two."""
    first = int(but == 0)
    a = places[cell, first]
    for r in range(terms.size):
        terms[r] = stack[a, r]
    for mode in range(first + 1, places.shape[1]):
        if mode != but:
            b = places[cell, mode]
            for r in range(terms.size):
                terms[r] *= stack[b, r]


@helper
def _total(terms: Floats) -> float:
    """In four chains, so that the additions overlap."""
    a = b = c = d = 0.0
    for r in range(terms.size // 4):
        a, b, c, d = a + terms[4 * r], b + terms[4 * r + 1], c + terms[4 * r + 2], d + terms[4 * r + 3]
    for r in range(terms.size // 4 * 4, terms.size):
        a += terms[r]
    return a + b + c + d


@Kernel
def model_at(model: Floats, stack: Floats, places: Places, terms: Floats) -> None:
    """`terms` is room for one row, here and below."""
    for cell in range(len(places)):
        _multiply(terms, stack, places, cell, EVERY_MODE)
        model[cell] = _total(terms)


@Kernel
def add_products(sums: Floats, stack: Floats, places: Places, terms: Floats, weights: Floats, mode: int) -> None:
    """The MTTKRP of the `weights`, into the mode's rows of `sums`."""
    for cell in range(len(places)):
        _multiply(terms, stack, places, cell, mode)
        row, weight = places[cell, mode], weights[cell]
        for r in range(terms.size):
            sums[row, r] += weight * terms[r]


@Kernel
def share_out(
    sums: Floats, stack: Floats, places: Places, terms: Floats, weights: Floats, modes: int, divide: bool
) -> float:
    """Add each component's value, times the weight, to the cell's rows in the first `modes`.

    With `divide`, the values are over the model's, and this returns the sum of the weights times its logarithm.
    """
    logs = 0.0
    for cell in range(len(places)):
        _multiply(terms, stack, places, cell, EVERY_MODE)
        weight = weights[cell]
        if divide:
            model = _total(terms) + TINY
            logs += weight * math.log(model)
            weight /= model
        for mode in range(modes):
            row = places[cell, mode]
            for r in range(terms.size):
                sums[row, r] += weight * terms[r]
    return logs


@Kernel
def add_outer_products(
    systems: Floats, stack: Floats, places: Places, terms: Floats, weights: Floats, mode: int
) -> None:
    """To each of the mode's rows, which come first in the stack, the weighted Gram matrix of its cells' products."""
    for cell in range(len(places)):
        _multiply(terms, stack, places, cell, mode)
        row = places[cell, mode]
        for r in range(terms.size):
            term = weights[cell] * terms[r]
            for s in range(terms.size):
                systems[row, r, s] += term * terms[s]
