"""Sum any loss f(x, m) over some cells, with its gradient and its Hessian for each factor row of one mode.

With p the product of a cell's rows in the other modes, w its weight and h the loss's curvature, a row has

    gradient = Σ w f'(x, m) p        Hessian = Σ w h p pᵀ

Both are MTTKRPs once each factor row a is *widened* by the products a_r a_s of its entries, for s ≤ r. A widened row
has a, then those products in the order of `numpy.tril_indices`, and zeros after either up to a whole *panel* of LANES
columns. So one compilation serves every rank and order. Both passes take:

- `sums`, with a row like a widened one for each of the mode's rows from the stack's `first_row` on. If it has no
  columns, only the losses are summed;
- `losses`, with Σ w f for each row of the stack, in all modes;
- `widened`, the stack of all modes' widened rows;
- `typical`, a typical magnitude of the model's values;
- `linear`: the loss is taken less this times m, for a caller that sums that term over all cells in closed form.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, rows, shifted
from shmbridge.kernels.cpu.basics.tiles import TILE_ROWS, product_tile, tile_width
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import NEAR
from shmbridge.tensor import Matrix

VALUE: Any = constant()  # f(x, m)
SLOPE: Any = constant()  # f'(x, m)
SECANT_SHARE: float = constant()  # The curvature is at least this share of f'(x, m) / (m - x).

LANES = tile_width(16)
LISTED_AT_ONCE = 64  # cells, whose widened rows stay in the cache between their two uses


def in_panels(columns: int) -> int:
    """Round a number of columns up to whole panels."""
    return -(-columns // LANES) * LANES


@Kernel
def widen(widened: Matrix, factor: Rows, rank: int, first_product: int) -> None:
    """Set each row of `widened` from the first `rank` entries of that of `factor`. The padding stays as it is."""
    for i in range(len(factor)):
        column = first_product
        for r in range(rank):
            entry = np.float64(factor[i, r])
            widened[i, r] = entry
            for s in range(r + 1):
                widened[i, np.uint64(column + s)] = entry * factor[i, s]
            column += r + 1


@helper
def _evaluate(
    terms: Matrix, count: int, typical: float, linear: float, value: Any, slope: Any, secant_share: float
) -> None:
    """Replace the first `count` columns of the three rows x, m and w of `terms` by w f, w f' and w h.

    Here f is the loss less `linear` times m. A cell without weight may lie outside the domain. The curvature h is the
    size of a difference of slopes: where a loss bends down, a step that took it as straight would go far too far.
    """
    for n in range(count):
        x = terms[0, n]
        m = terms[1, n]
        weight = terms[2, n]
        step = NEAR * (abs(m) + NEAR * typical)
        here = slope(x, m)
        curvature = abs(slope(x, m + step) - here) / step
        least = secant_share * abs(here) / (abs(m - x) + step) if secant_share else 0.0
        loss = value(x, m) - linear * m
        terms[0, n] = weight * loss if weight else 0.0
        terms[1, n] = weight * (here - linear) if weight else 0.0
        terms[2, n] = weight * (curvature if curvature > least else least) if weight else 0.0


@Kernel
def over_tile(
    sums: Matrix,
    first_row: int,
    losses: Matrix,
    widened: Matrix,
    rank: int,
    typical: float,
    linear: float,
    values: Matrix,
    weights: Matrix,
    axes: Indices,
) -> None:
    """Add the sums over a dense box, whose `values` and `weights` are flat. Without any weights, each is 1.

    `axes` has a column for each of at least two modes: the box's first row of the stack, its length, and its stride.
    The mode of the `sums` comes first. The cells are taken as fibers along the last, LANES fibers side by side.
    """
    outer = axes.shape[1] - 1
    first_inner = axes[0, outer]
    length = axes[1, outer]
    stride = axes[2, outer]
    panels = sums.shape[1] // LANES
    all_panels = widened.shape[1] // LANES
    wide = rows(widened, LANES, LANES, 0)
    sum_rows = rows(sums, LANES, LANES, 0)

    # The last mode's rows are copied panel by panel, so that the products read them in order.
    height = length + TILE_ROWS
    inner_rows = np.zeros(height * rank)
    inner_panels = np.empty(panels * length * LANES)
    for k in range(length):
        for r in range(rank):
            inner_rows[k * rank + r] = widened[first_inner + k, r]
        for panel in range(panels):
            rows(inner_panels, LANES, LANES, 0)[panel * length + k] = wide[(first_inner + k) * all_panels + panel]

    terms = np.zeros((3, height * LANES))
    flat_terms = terms.reshape(-1)
    term_rows = rows(terms, LANES, LANES, 0)
    products = np.zeros((rank, LANES))  # of each fiber's rows in the outer modes
    places = np.zeros((outer, LANES), np.int64)  # those rows
    indices = np.zeros(outer, np.int64)  # of the next fiber
    inner_losses = np.zeros(length * LANES)
    fiber_losses = np.zeros(LANES)

    fibers = values.size // length
    for first in range(0, fibers, LANES):
        count = min(LANES, fibers - first)
        for lane in range(count):
            start = _place_fiber(places, lane, indices, axes)
            for r in range(rank):
                product = 1.0
                for mode in range(outer):
                    product *= widened[np.uint64(places[mode, lane]), r]
                products[r, lane] = product
            for k in range(length):
                terms[0, np.uint64(k * LANES + lane)] = values[np.uint64(start + k * stride)]
            if weights.size:
                for k in range(length):
                    terms[2, np.uint64(k * LANES + lane)] = weights[np.uint64(start + k * stride)]
        if not weights.size:
            for k in range(length):
                term_rows[2 * height + k] = as_row(term_rows, 1.0)
        for lane in range(count, LANES):
            for k in range(length):
                terms[2, np.uint64(k * LANES + lane)] = 0

        for k in range(0, length, TILE_ROWS):
            model = product_tile(inner_rows, k * rank, rank, 1, rows(products, LANES, LANES, 0), rank)
            for j in range(TILE_ROWS):
                term_rows[height + k + j] = model[j]
        _evaluate(terms, length * LANES, typical, linear, VALUE, SLOPE, SECANT_SHARE)

        along_fibers = as_row(term_rows, 0.0)
        for k in range(length):
            along_fibers += term_rows[k]
            rows(inner_losses, LANES, LANES, 0)[k] += term_rows[k]
        rows(fiber_losses, LANES, LANES, 0)[0] = along_fibers
        for lane in range(count):
            for mode in range(outer):
                losses[np.uint64(places[mode, lane])] += fiber_losses[lane]

        for panel in range(panels):
            first_term = (1 if panel * LANES < rank else 2) * height * LANES  # of the slopes, or of the curvatures
            # A view does not keep its array alive, so this one is made anew from the array.
            right = shifted(rows(inner_panels, LANES, LANES, 0), panel * length)
            for lane in range(0, count, TILE_ROWS):
                tile = product_tile(flat_terms, first_term + lane, 1, LANES, right, length)
                for j in range(min(TILE_ROWS, count - lane)):
                    row = tile[j]
                    for mode in range(1, outer):
                        row *= wide[places[mode, np.uint64(lane + j)] * all_panels + panel]
                    sum_rows[(places[0, np.uint64(lane + j)] - first_row) * panels + panel] += row

    for k in range(length):
        losses[first_inner + k] += lane_sum(rows(inner_losses, LANES, LANES, 0)[k])


@helper
def _place_fiber(places: Indices, lane: int, indices: Indices, axes: Indices) -> Any:
    """Note the rows of the fiber with these `indices`, advance those to the next fiber, and return its first cell."""
    start = 0
    for mode in range(indices.size):
        places[mode, lane] = axes[0, mode] + indices[mode]
        start += indices[mode] * axes[2, mode]
    for mode in range(indices.size - 1, -1, -1):
        indices[mode] += 1
        if indices[mode] < axes[1, mode]:
            break
        indices[mode] = 0
    return start


@Kernel
def over_list(
    sums: Matrix,
    first_row: int,
    losses: Matrix,
    widened: Matrix,
    rank: int,
    typical: float,
    linear: float,
    values: NDArray[Any],
    weights: NDArray[Any],
    coords: NDArray[Any],
    shifts: Indices,
    modes: Indices,
    span: tuple[int, int],
) -> None:
    """Add the sums over a `span` of listed cells. Their `coords` plus the `shifts` are rows of the stack.

    Without any `weights`, each is 1. `modes` has all modes, with that of the `sums` first.
    """
    panels = sums.shape[1] // LANES
    all_panels = widened.shape[1] // LANES
    wide = rows(widened, LANES, LANES, 0)
    sum_rows = rows(sums, LANES, LANES, 0)
    terms = np.zeros((3, LISTED_AT_ONCE))
    places = np.zeros((LISTED_AT_ONCE, modes.size), np.uint64)
    for first in range(span[0], span[1], LISTED_AT_ONCE):
        count = min(LISTED_AT_ONCE, span[1] - first)
        for n in range(count):
            for k in range(modes.size):
                mode = np.uint64(modes[k])
                places[n, k] = np.int64(coords[mode, np.uint64(first + n)]) + shifts[mode]
            components = as_row(wide, 0.0)
            for panel in range(-(-rank // LANES)):
                row = as_row(wide, 1.0)
                for k in range(modes.size):
                    row *= wide[np.int64(places[n, k]) * all_panels + panel]
                components += row
            terms[0, n] = values[np.uint64(first + n)]
            terms[1, n] = lane_sum(components)
            terms[2, n] = weights[np.uint64(first + n)] if weights.size else 1
        _evaluate(terms, count, typical, linear, VALUE, SLOPE, SECANT_SHARE)
        for n in range(count):
            for k in range(modes.size):
                losses[places[n, k]] += terms[0, n]
            for panel in range(panels):
                row = as_row(wide, terms[1, n] if panel * LANES < rank else terms[2, n])
                for k in range(1, modes.size):
                    row *= wide[np.int64(places[n, k]) * all_panels + panel]
                sum_rows[(np.int64(places[n, 0]) - first_row) * panels + panel] += row
