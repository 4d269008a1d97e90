"""These kernels take sums of a CP model over a list of cells, in plain loops.

One compilation serves every rank and order, so these may vary at run time, as a stream's do. All kernels take:

- `stack`, one matrix that holds the rows of all factors;
- `places`, as cells x modes, which are each cell's rows of the stack;
- `products`, room for one number per component. Its length is the rank, and further columns of the stack are ignored.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import Kernel, helper
from shmbridge.kernels.thresholds import MODEL_GUARD

Floats = NDArray[np.float64]
Places = NDArray[np.int64]

NO_MODE = -1


@helper
def _multiply(products: Floats, stack: Floats, places: Places, cell: int, skipped: int) -> None:
    """Set `products` to the elementwise product of the cell's rows in all modes but `skipped`. One must remain."""
    first = int(skipped == 0)
    first_row = places[cell, first]
    for r in range(products.size):
        products[r] = stack[first_row, r]
    for mode in range(first + 1, places.shape[1]):
        if mode != skipped:
            row = places[cell, mode]
            for r in range(products.size):
                products[r] *= stack[row, r]


@helper
def _total(products: Floats) -> float:
    """Return the sum, which is taken in four chains so that the additions overlap."""
    a = b = c = d = 0.0
    for r in range(products.size // 4):
        a += products[4 * r]
        b += products[4 * r + 1]
        c += products[4 * r + 2]
        d += products[4 * r + 3]
    for r in range(products.size // 4 * 4, products.size):
        a += products[r]
    return a + b + c + d


@Kernel
def model_at(model: Floats, stack: Floats, places: Places, products: Floats) -> None:
    """Set `model` to the model's value at each cell."""
    for cell in range(len(places)):
        _multiply(products, stack, places, cell, NO_MODE)
        model[cell] = _total(products)


@Kernel
def add_by_component(sums: Floats, stack: Floats, places: Places, products: Floats, terms: Floats) -> None:
    """Add Σ t m_r to ``sums[r]``, where t is a cell's term and m_r is the value of component r there."""
    for cell in range(len(places)):
        _multiply(products, stack, places, cell, NO_MODE)
        term = terms[cell]
        for r in range(products.size):
            sums[r] += term * products[r]


@Kernel
def add_products(sums: Floats, stack: Floats, places: Places, products: Floats, terms: Floats, mode: int) -> None:
    """Add the MTTKRP of the `terms` to the mode's rows of `sums`, which is laid out like the stack."""
    for cell in range(len(places)):
        _multiply(products, stack, places, cell, mode)
        row = places[cell, mode]
        term = terms[cell]
        for r in range(products.size):
            sums[row, r] += term * products[r]


@Kernel
def share_out(
    sums: Floats, stack: Floats, places: Places, products: Floats, terms: Floats, modes: int, divide: bool
) -> float:
    """Add t m_r to column r of each cell's rows in the first `modes`, where t is its term and m_r a component's value.

    With `divide`, add t m_r / m instead, where m is the model's value, and return Σ t log m.
    """
    logs = 0.0
    for cell in range(len(places)):
        _multiply(products, stack, places, cell, NO_MODE)
        term = terms[cell]
        if divide:
            model = _total(products) + MODEL_GUARD
            logs += term * math.log(model)
            term /= model
        for mode in range(modes):
            row = places[cell, mode]
            for r in range(products.size):
                sums[row, r] += term * products[r]
    return logs


@Kernel
def add_outer_products(
    systems: Floats, stack: Floats, places: Places, products: Floats, terms: Floats, mode: int, first_row: int
) -> None:
    """Add t p pᵀ to the matrix of each cell's row in `mode`, where t is its term and p the product of its other rows.

    ``systems[0]`` belongs to the stack's `first_row`.
    """
    for cell in range(len(places)):
        _multiply(products, stack, places, cell, mode)
        row = places[cell, mode] - first_row
        for r in range(products.size):
            left = terms[cell] * products[r]
            for s in range(products.size):
                systems[row, r, s] += left * products[s]
