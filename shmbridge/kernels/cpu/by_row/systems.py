"""Many small least-squares systems, one for each factor row. The lanes of a vector hold different rows.

A row's system is built in the cache just before it is solved, so that no matrix is ever stored for each row.
"""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.by_row.products import CellRows, add_moments
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices, drain
from shmbridge.kernels.cpu.rows import beside, filled, if_less, prefetch, rows, total
from shmbridge.kernels.cpu.tiles import CHUNK
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
OTHERS: int = constant()
LOOKAHEAD: int = constant()
SPREADS: bool = constant()  # the entries have variances

LANES = 16
SWEEPS = 8  # of coordinate descent. A fixed number, so that a row's result does not depend on its neighbours
VANISHED = 1e-24  # of an entry's variance: a smaller square is zero, or it would sink into slow subnormal numbers


@Kernel
def solve_each(
    stack: Rows,
    variances: Matrix,
    first_row: int,
    sums: Rows,
    cells: CellRows,
    starts: Indices,
    sign: float,
    plan: Indices,
    by_kind: Matrix,
    received: Matrix,
    shared: Matrix,
    prior: Matrix,
    strengths: Matrix,
    brake: Matrix,
    noise: float,
    singular: float,
    nonneg: bool,
    totals: Matrix,
) -> tuple[float, float, float, float]:
    """Each row a of the `plan` minimises ``a (E + P) aᵀ - 2 a (b + c)``. If `nonneg`, it descends from where it is.

    b is its row of `sums`, which is drained, and `shared` has P with c below it. The moments of its kind, of the
    `received` and of its cells add up, times `sign`, to G, and with the expected squares as the diagonal to E.
    With SPREADS, the `prior` joins `shared`. It, and what E has beyond G, act on a row with one of the `strengths`.
    A `brake` has a matrix whose product with the row joins b, and below it what joins the diagonal, both for each unit
    of G's trace. The `plan` has each row's index, its kind, and its span of the `received`.

    `totals` gets the lower triangle of the new rows' Gram matrix, their sums, and their variances' sums. Returns the
    sums of a b, of a G aᵀ, of what the variances add to that, and of the logarithms of the variances.
    """
    rank = shared.shape[1]
    size = rank * (rank + 1) // 2
    room = np.zeros((COLUMNS + 1 + CHUNK) * COLUMNS + (2 * size + rank * (rank + 8)) * LANES + 8)
    room = room[-np.int64(room.ctypes.data) % 64 // 8 :]  # a vector across two cache lines takes twice as long
    moments, held = room[: (COLUMNS + 1) * COLUMNS], room[(COLUMNS + 1) * COLUMNS : (COLUMNS + 1 + CHUNK) * COLUMNS]
    table = room[moments.size + held.size :][: (2 * size + rank * (rank + 8)) * LANES].reshape(-1, LANES)
    packed, added, system = table[: size + rank], table[size + rank :], table[2 * size + 8 * rank :]
    lanes, places = (
        table[2 * size + rank : 2 * size + 8 * rank].reshape(7, rank, LANES),
        np.empty(size + rank, np.uint64),
    )
    for r in range(rank):
        places[size + r] = COLUMNS * COLUMNS + r
        for s in range(r + 1):
            places[r * (r + 1) // 2 + s] = s * COLUMNS + r
    own, loaded, is_real = rows(moments, COLUMNS, WIDTH, 0), np.full(LANES, -1), np.zeros(LANES)
    lane_strengths = np.zeros(LANES)
    views = rows(held, COLUMNS, WIDTH, 0), rows(stack, COLUMNS, WIDTH, 0), rows(variances, COLUMNS, WIDTH, 0)
    g, e, gram = rows(packed, LANES, LANES, 0), rows(system, LANES, LANES, 0), rows(added, LANES, LANES, 0)
    b, side, a = rows(lanes[0], LANES, LANES, 0), rows(lanes[1], LANES, LANES, 0), rows(lanes[2], LANES, LANES, 0)
    inverses, v = rows(lanes[3], LANES, LANES, 0), rows(lanes[4], LANES, LANES, 0)
    column_sums, variance_sums = rows(lanes[5], LANES, LANES, 0), rows(lanes[6], LANES, LANES, 0)
    inner = squares = doubt = trace = filled(g, 0.0)
    logs = 0.0
    for first in range(0, len(plan), LANES):
        count, is_current = min(LANES, len(plan) - first), True
        for lane in range(count):
            i, kind, low, high = (
                plan[first + lane, 0],
                plan[first + lane, 1],
                plan[first + lane, 2],
                plan[first + lane, 3],
            )
            later = plan[min(first + lane + LANES, len(plan) - 1), 0]
            for block in range(COLUMNS // WIDTH):
                prefetch(rows(sums, COLUMNS, WIDTH, block), later)
                prefetch(beside(views[1], block), first_row + later)
                if SPREADS:
                    prefetch(beside(views[2], block), first_row + later)
                beside(views[0], block)[0] = filled(own, drain(rows(sums, COLUMNS, WIDTH, block), sums.shape, i))
            for r in range(rank):
                lanes[0, np.uint64(r), np.uint64(lane)] = held[np.uint64(r)]
            for r in range(rank if nonneg or brake.size else 0):
                lanes[2, np.uint64(r), np.uint64(lane)] = stack[np.uint64(first_row + i), np.uint64(r)]

            if SPREADS and lane_strengths[lane] != strengths[i]:
                lane_strengths[lane] = strengths[i]
                is_current = False

            is_of_its_kind = low == high and starts[i] == starts[i + 1]
            if is_of_its_kind and loaded[lane] == kind:
                continue
            loaded[lane], is_current = kind if is_of_its_kind else -1, False
            for block in range(COLUMNS // WIDTH):
                to, of_kind = beside(own, block), rows(by_kind, COLUMNS, WIDTH, block)
                for r in range(COLUMNS + 1):
                    to[r] = of_kind[kind * (COLUMNS + 1) + r]
                for j in range(low, high):
                    for r in range(COLUMNS + 1):
                        to[r] += rows(received, COLUMNS, WIDTH, block)[j * (COLUMNS + 1) + r]
            add_moments(own, held, views, cells, starts[i], starts[i + 1], (COLUMNS, WIDTH, OTHERS, LOOKAHEAD, SPREADS))
            for t in range(size + rank):
                packed[np.uint64(t), np.uint64(lane)] = moments[places[np.uint64(t)]]
        is_real[:] = 0
        is_real[:count] = 1

        strength = rows(lane_strengths, LANES, LANES, 0)[0]
        if not is_current:
            trace = _assemble(e, g, sign, shared, brake)
            if SPREADS:
                _add_prior(e, g, sign, prior, strength)
            if not nonneg:
                _factorise(e, inverses, side, rank, singular)
        for r in range(rank):
            pull = filled(g, 0.0)
            for s in range(rank if brake.size else 0):
                pull += a[s] * brake[s, r]
            side[r] = b[r] + trace * pull + shared[rank, r]
            if SPREADS:
                side[r] += strength * prior[rank, r]
        if nonneg:
            _descend(e, side, a, inverses, rank)
        else:
            _substitute(e, side, a, inverses, rank)

        real = rows(is_real, LANES, LANES, 0)[0]
        for r in range(rank):
            if SPREADS:
                expected = if_less(sign * g[size + r], 0.0, 0.0, sign * g[size + r])
                v[r] = real * noise / (expected + shared[r, r] + prior[r, r])
                a[r] = if_less(a[r] * a[r], VANISHED * v[r], 0.0, a[r])
                doubt += expected * v[r] + real * (expected - sign * g[r * (r + 3) // 2]) * a[r] * a[r]
                variance_sums[r] += v[r]
            a[r] *= real
        for lane in range(count):
            i, product = np.uint64(first_row + plan[first + lane, 0]), 1.0
            for r in range(rank):
                stack[i, np.uint64(r)] = lanes[2, np.uint64(r), np.uint64(lane)]
                if stack.itemsize < 8:  # the totals are of the rows as they were rounded
                    lanes[2, np.uint64(r), np.uint64(lane)] = stack[i, np.uint64(r)]
                if SPREADS:
                    variances[i, np.uint64(r)] = lanes[4, np.uint64(r), np.uint64(lane)]
                    product *= lanes[4, np.uint64(r), np.uint64(lane)]
                    if not 1e-150 < product < 1e150:
                        logs, product = logs + math.log(product), 1.0
            if SPREADS:
                logs += math.log(product)
        for r in range(rank):
            row, across = r * (r + 1) // 2, filled(g, 0.0)
            for s in range(r):
                across += g[row + s] * a[s]
                gram[row + s] += a[r] * a[s]
            gram[row + r] += a[r] * a[r]
            squares += a[r] * (2.0 * across + g[row + r] * a[r])
            inner += a[r] * b[r]
            column_sums[r] += a[r]

    for r in range(rank):
        totals[rank, r], totals[rank + 1, r] = total(column_sums[r]), total(variance_sums[r])
        for s in range(r + 1):
            totals[r, s] = total(gram[r * (r + 1) // 2 + s])
    return total(inner), sign * total(squares), total(doubt), logs


@helper
def _assemble(e: Any, g: Any, sign: float, shared: Matrix, brake: Matrix) -> Any:
    """The system's lower triangle, from the packed moments. Returns their trace."""
    rank, trace = shared.shape[1], filled(g, 0.0)
    for r in range(rank):
        trace += sign * g[r * (r + 3) // 2]
    for r in range(rank):
        for s in range(r + 1):
            e[r * rank + s] = sign * g[r * (r + 1) // 2 + s] + shared[np.uint64(r), np.uint64(s)]
        if brake.size:
            e[r * rank + r] += trace * brake[rank, r]
    return trace


@helper
def _add_prior(e: Any, g: Any, sign: float, prior: Matrix, strength: Any) -> None:
    """Add to the system the prior, and what the other modes' variances add to the expected squares."""
    rank = prior.shape[1]
    for r in range(rank):
        for s in range(r + 1):
            e[r * rank + s] += strength * prior[np.uint64(r), np.uint64(s)]
        e[r * rank + r] += strength * sign * (g[rank * (rank + 1) // 2 + r] - g[r * (r + 3) // 2])


@helper
def _descend(g: Any, b: Any, a: Any, inverses: Any, rank: int) -> None:
    """An entry that has no effect stays, so that its component can come back to life."""
    for r in range(rank):
        inverses[r] = if_less(filled(g, LEAST_SQUARE), g[r * rank + r], 1.0 / g[r * rank + r], 0.0)
    for _ in range(SWEEPS):
        for r in range(rank):
            residual, other = b[r], filled(g, 0.0)
            for s in range(rank):  # two chains hide the latency of the additions
                residual, other = other - g[max(r, s) * rank + min(r, s)] * a[s], residual
            moved = a[r] + (residual + other) * inverses[r]
            a[r] = if_less(moved, 0.0, 0.0, moved)


@helper
def _factorise(g: Any, inverses: Any, scaled: Any, rank: int, singular: float) -> None:
    """G = L D Lᵀ in place, with L D below the diagonal. A component that depends on earlier ones gets 0.

    It goes by columns, two rows at a time, so that no sum waits for the one before.
    """
    for s in range(rank):
        rest = whole = g[s * rank + s]
        for k in range(s):
            scaled[k] = g[s * rank + k] * inverses[k]
            rest = rest - scaled[k] * g[s * rank + k]
        inverses[s] = if_less(singular * whole + LEAST_SQUARE, rest, 1.0 / rest, 0.0)
        for r in range(s + 1, rank, 2):
            below = min(r + 1, rank - 1)
            rest, other = g[r * rank + s], g[below * rank + s]
            for k in range(s):
                rest, other = rest - g[r * rank + k] * scaled[k], other - g[below * rank + k] * scaled[k]
            g[r * rank + s], g[below * rank + s] = rest, other


@helper
def _substitute(g: Any, b: Any, a: Any, inverses: Any, rank: int) -> None:
    for r in range(rank):
        rest = b[r]
        for k in range(r):
            rest = rest - g[r * rank + k] * a[k]
        a[r], b[r] = rest * inverses[r], rest
    for r in range(rank - 1, -1, -1):
        a[r] = solved = b[r] * inverses[r]
        for k in range(r):
            b[k] = b[k] - g[r * rank + k] * solved
