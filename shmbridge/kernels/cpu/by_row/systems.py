"""Solve many small least-squares systems, one for each factor row.

A row's system is built in the cache just before it is solved, so that no matrix is ever stored for each row.

LANES factor rows are solved at once, each in one lane of the vectors. So in this module a view's element, such as
``a[r]``, is one number of each of those LANES problems, and the formulas read as if for a single problem.

A *packed* matrix is its lower triangle, row after row. Packed moments have their expected squares after that triangle.
`products.py` says what moments are.
"""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain
from shmbridge.kernels.cpu.basics.rows import as_row, if_less, in_block, lane_sum, prefetch, rows
from shmbridge.kernels.cpu.by_row.products import CHUNK_ROWS, CellRows, add_moments
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
OTHERS: int = constant()  # the number of other modes
LOOKAHEAD: int = constant()  # cells between the prefetch of their rows and their use
SPREADS: bool = constant()  # the factors' entries have variances, and there is a prior
WEIGHTED: bool = constant()  # the cells have weights

LANES = 16  # two or four vectors of float64, whose chains of dependent operations overlap
SWEEPS = 8  # of coordinate descent. The number is fixed, so that a row's result does not depend on its neighbours
VANISHED = 1e-24  # of an entry's variance: a smaller square is zero, or it would sink into slow subnormal numbers

# A sum of logarithms is taken as the logarithm of a product, whenever that product leaves this range.
LEAST_PRODUCT = 1e-150
MOST_PRODUCT = 1e150

# The columns of `plan`, which has a line for each factor row to solve.
ROW = 0  # its index in the mode
KIND = 1  # which of `by_kind` it has
FIRST_RECEIVED = 2  # its span of `received`
END_RECEIVED = 3

# The kernel's vectors of `rank` numbers, each for LANES rows.
_MTTKRP = 0
_RIGHT_SIDE = 1
_SOLUTION = 2
_INVERSE_PIVOTS = 3
_VARIANCES = 4
_COLUMN_SUMS = 5
_VARIANCE_SUMS = 6
_VECTOR_COUNT = 7

_NO_KIND = -1  # of a lane whose moments no other row can use
_CACHE_LINE = 64  # bytes


@Kernel
def solve_each(
    stack: Rows,
    variances: Matrix,
    first_row: int,
    sums: Rows,
    cells: CellRows,
    cell_weights: Matrix,
    starts: Indices,
    sign: float,
    plan: Indices,
    by_kind: Matrix,
    received: Matrix,
    shared: Matrix,
    ridge: Matrix,
    shares: Matrix,
    prior: Matrix,
    strengths: Matrix,
    proximal: Matrix,
    noise: float,
    singular: float,
    nonneg: bool,
    totals: Matrix,
) -> tuple[float, float, float, float]:
    """Set each row a of the `plan` to the minimiser of ``a H aᵀ - 2 a · h``. Row 0 is the stack's `first_row`.

        H = G + S + u diag(c) + trace(G) diag(d) + t (P + diag(q - diag(G)))
        h = b + s + trace(G) a₀ Q + t p

    - G and q are the Gram matrix and the expected squares of the row's observed cells. Together they are `sign` times
      the sum of three sets of moments: those of the row's kind in `by_kind`, its span of `received` from other procs,
      and those of its own `cells`. The sign is -1 if those cells are taken back from all.
    - b is the row's MTTKRP, which is drained from `sums`.
    - `shared` is S with s below it. All rows have these terms.
    - `ridge` is c, and u is the row's element of `shares`, or 0 if there are none.
    - `proximal` is Q with d below it, or is empty. a₀ is the row before the update.
    - `prior` is P with p below it, and t is the row's element of `strengths`. These terms count only with SPREADS.

    With `nonneg`, the row takes `SWEEPS` of non-negative coordinate descent from a₀. Otherwise the system is solved
    exactly, and a pivot under `singular` times its diagonal element counts as 0. With SPREADS, the row's `variances`
    become ``v = noise / (q + diag(S) + u c + diag(P))``.

    `totals` gets the lower triangle of the new rows' Gram matrix, then a row of their sums, then one of the sums of v.
    Return four sums over the rows: of a · b, of a G aᵀ, of ``q · v + (q - diag(G)) · a²``, which is what the variances
    add to the expected squared error, and of log v.
    """
    rank = shared.shape[1]
    triangle = rank * (rank + 1) // 2

    # Cut all scratch space from one aligned array, since a vector across two cache lines takes twice as long to load.
    moments_size = (COLUMNS + 1) * COLUMNS
    lanes_start = moments_size + CHUNK_ROWS * COLUMNS
    gram_start = triangle + rank  # this and the next three count rows of LANES
    vectors_start = gram_start + triangle
    system_start = vectors_start + _VECTOR_COUNT * rank
    lanes_end = system_start + rank * rank
    scratch = np.zeros(lanes_start + lanes_end * LANES + _CACHE_LINE // 8)
    scratch = scratch[-np.int64(scratch.ctypes.data) % _CACHE_LINE // 8 :]
    one_rows_moments = scratch[:moments_size]
    chunk = scratch[moments_size:lanes_start]
    by_lane = scratch[lanes_start:][: lanes_end * LANES].reshape(-1, LANES)
    packed_moments = by_lane[:gram_start]
    vectors = by_lane[vectors_start:system_start].reshape(_VECTOR_COUNT, rank, LANES)

    # Element t of the packed moments is element `sources[t]` of one row's moments.
    sources = np.empty(triangle + rank, np.uint64)
    for r in range(rank):
        sources[triangle + r] = COLUMNS * COLUMNS + r
        for s in range(r + 1):
            sources[_row_start(r) + s] = s * COLUMNS + r

    lane_kinds = np.full(LANES, _NO_KIND)
    lane_strengths = np.zeros(LANES)
    lane_shares = np.zeros(LANES)
    lane_is_used = np.zeros(LANES)

    # These views are of ordinary rows.
    moment_rows = rows(one_rows_moments, COLUMNS, WIDTH, 0)
    chunk_rows = rows(chunk, COLUMNS, WIDTH, 0)
    stack_rows = rows(stack, COLUMNS, WIDTH, 0)
    variance_rows = rows(variances, COLUMNS, WIDTH, 0)

    # These have a lane for each problem.
    moments = rows(packed_moments, LANES, LANES, 0)  # G and q, packed, and not yet multiplied by the sign
    system = rows(by_lane[system_start:], LANES, LANES, 0)  # H, as rank x rank
    new_gram = rows(by_lane[gram_start:], LANES, LANES, 0)  # packed
    b = rows(vectors[_MTTKRP], LANES, LANES, 0)
    right_side = rows(vectors[_RIGHT_SIDE], LANES, LANES, 0)  # h
    a = rows(vectors[_SOLUTION], LANES, LANES, 0)
    inverse_pivots = rows(vectors[_INVERSE_PIVOTS], LANES, LANES, 0)
    v = rows(vectors[_VARIANCES], LANES, LANES, 0)
    column_sums = rows(vectors[_COLUMN_SUMS], LANES, LANES, 0)
    variance_sums = rows(vectors[_VARIANCE_SUMS], LANES, LANES, 0)
    inner = model_squares = added_error = trace = as_row(moments, 0.0)
    log_variances = 0.0

    for first in range(0, len(plan), LANES):
        count = min(LANES, len(plan) - first)

        # Load each row into its lane. If no lane's system changes, the last factorisation serves again.
        systems_changed = False
        for lane in range(count):
            i = plan[first + lane, ROW]
            kind = plan[first + lane, KIND]
            first_received = plan[first + lane, FIRST_RECEIVED]
            end_received = plan[first + lane, END_RECEIVED]
            later = plan[min(first + lane + LANES, len(plan) - 1), ROW]
            for block in range(COLUMNS // WIDTH):
                sum_rows = rows(sums, COLUMNS, WIDTH, block)
                prefetch(sum_rows, later)
                prefetch(in_block(stack_rows, block), first_row + later)
                if SPREADS:
                    prefetch(in_block(variance_rows, block), first_row + later)
                in_block(chunk_rows, block)[0] = as_row(chunk_rows, drain(sum_rows, sums.shape, i))
            for r in range(rank):
                vectors[_MTTKRP, np.uint64(r), np.uint64(lane)] = chunk[np.uint64(r)]
            if nonneg or proximal.size:
                for r in range(rank):
                    vectors[_SOLUTION, np.uint64(r), np.uint64(lane)] = stack[np.uint64(first_row + i), np.uint64(r)]

            if SPREADS and lane_strengths[lane] != strengths[i]:
                lane_strengths[lane] = strengths[i]
                systems_changed = True
            if shares.size and lane_shares[lane] != shares[i]:
                lane_shares[lane] = shares[i]
                systems_changed = True

            has_only_its_kind = first_received == end_received and starts[i] == starts[i + 1]
            if has_only_its_kind and lane_kinds[lane] == kind:
                continue
            lane_kinds[lane] = kind if has_only_its_kind else _NO_KIND
            systems_changed = True
            for block in range(COLUMNS // WIDTH):
                target = in_block(moment_rows, block)
                kind_rows = rows(by_kind, COLUMNS, WIDTH, block)
                for r in range(COLUMNS + 1):
                    target[r] = kind_rows[kind * (COLUMNS + 1) + r]
                for j in range(first_received, end_received):
                    for r in range(COLUMNS + 1):
                        target[r] += rows(received, COLUMNS, WIDTH, block)[j * (COLUMNS + 1) + r]
            views = chunk_rows, stack_rows, variance_rows
            constants = COLUMNS, WIDTH, OTHERS, LOOKAHEAD, SPREADS, WEIGHTED
            add_moments(moment_rows, chunk, views, cells, cell_weights, starts[i], starts[i + 1], constants)
            for t in range(triangle + rank):
                packed_moments[np.uint64(t), np.uint64(lane)] = one_rows_moments[sources[np.uint64(t)]]
        lane_is_used[:] = 0
        lane_is_used[:count] = 1

        # Build H and h, and solve.
        strength = rows(lane_strengths, LANES, LANES, 0)[0]
        share = rows(lane_shares, LANES, LANES, 0)[0]
        if systems_changed:
            trace = _assemble(system, moments, sign, shared, proximal)
            for r in range(rank):
                system[r * rank + r] += share * ridge[r]
            if SPREADS:
                _add_prior(system, moments, sign, prior, strength)
            if not nonneg:
                _factorise(system, inverse_pivots, right_side, rank, singular)
        for r in range(rank):
            towards_old = as_row(moments, 0.0)  # a₀ Q
            if proximal.size:
                for s in range(rank):
                    towards_old += a[s] * proximal[s, r]
            right_side[r] = b[r] + trace * towards_old + shared[rank, r]
            if SPREADS:
                right_side[r] += strength * prior[rank, r]
        if nonneg:
            _descend(system, right_side, a, inverse_pivots, rank)
        else:
            _substitute(system, right_side, a, inverse_pivots, rank)

        # Find the variances, and clear the unused lanes so that they add nothing to the totals.
        is_used = rows(lane_is_used, LANES, LANES, 0)[0]
        for r in range(rank):
            if SPREADS:
                q = sign * moments[triangle + r]
                q = if_less(q, 0.0, 0.0, q)  # a difference of moments can round to below 0
                v[r] = is_used * noise / (q + shared[r, r] + share * ridge[r] + prior[r, r])
                a[r] = if_less(a[r] * a[r], VANISHED * v[r], 0.0, a[r])
                added_error += q * v[r] + is_used * (q - sign * moments[_diagonal(r)]) * a[r] * a[r]
                variance_sums[r] += v[r]
            a[r] *= is_used

        # Store each lane's row.
        for lane in range(count):
            stack_row = np.uint64(first_row + plan[first + lane, ROW])
            product = 1.0
            for r in range(rank):
                stack[stack_row, np.uint64(r)] = vectors[_SOLUTION, np.uint64(r), np.uint64(lane)]
                if stack.itemsize < 8:  # the totals are of the rows as they were rounded
                    vectors[_SOLUTION, np.uint64(r), np.uint64(lane)] = stack[stack_row, np.uint64(r)]
                if SPREADS:
                    variance = vectors[_VARIANCES, np.uint64(r), np.uint64(lane)]
                    variances[stack_row, np.uint64(r)] = variance
                    product *= variance
                    if not LEAST_PRODUCT < product < MOST_PRODUCT:
                        log_variances += math.log(product)
                        product = 1.0
            if SPREADS:
                log_variances += math.log(product)

        # Add the rows to the totals.
        for r in range(rank):
            row = _row_start(r)
            off_diagonal = as_row(moments, 0.0)
            for s in range(r):
                off_diagonal += moments[row + s] * a[s]
                new_gram[row + s] += a[r] * a[s]
            new_gram[row + r] += a[r] * a[r]
            model_squares += a[r] * (2.0 * off_diagonal + moments[row + r] * a[r])
            inner += a[r] * b[r]
            column_sums[r] += a[r]

    for r in range(rank):
        totals[rank, r] = lane_sum(column_sums[r])
        totals[rank + 1, r] = lane_sum(variance_sums[r])
        for s in range(r + 1):
            totals[r, s] = lane_sum(new_gram[_row_start(r) + s])
    return lane_sum(inner), sign * lane_sum(model_squares), lane_sum(added_error), log_variances


@helper
def _row_start(r: int) -> int:
    """Return where row r begins in a packed matrix. For r equal to the rank, that is where the matrix ends."""
    return r * (r + 1) // 2


@helper
def _diagonal(r: int) -> int:
    """Return where the element (r, r) is in a packed matrix."""
    return r * (r + 3) // 2


@helper
def _assemble(system: Any, moments: Any, sign: float, shared: Matrix, proximal: Matrix) -> Any:
    """Set the lower triangle of `system` to ``G + S + trace(G) diag(d)``, and return trace(G)."""
    rank = shared.shape[1]
    trace = as_row(moments, 0.0)
    for r in range(rank):
        trace += sign * moments[_diagonal(r)]
    for r in range(rank):
        for s in range(r + 1):
            system[r * rank + s] = sign * moments[_row_start(r) + s] + shared[np.uint64(r), np.uint64(s)]
        if proximal.size:
            system[r * rank + r] += trace * proximal[rank, r]
    return trace


@helper
def _add_prior(system: Any, moments: Any, sign: float, prior: Matrix, strength: Any) -> None:
    """Add ``t (P + diag(q - diag(G)))`` to `system`. The second term comes from the variances of the other modes."""
    rank = prior.shape[1]
    for r in range(rank):
        for s in range(r + 1):
            system[r * rank + s] += strength * prior[np.uint64(r), np.uint64(s)]
        system[r * rank + r] += strength * sign * (moments[_row_start(rank) + r] - moments[_diagonal(r)])


@helper
def _descend(system: Any, right_side: Any, a: Any, inverse_pivots: Any, rank: int) -> None:
    """Repeat ``a[r] = max(0, a[r] + (h - H a)[r] / H[r, r])`` for each r, `SWEEPS` times.

    An entry with H[r, r] = 0 has no effect. It keeps its value, so that its component can come back to life.
    """
    for r in range(rank):
        pivot = system[r * rank + r]
        inverse_pivots[r] = if_less(as_row(system, LEAST_SQUARE), pivot, 1.0 / pivot, 0.0)
    for _ in range(SWEEPS):
        for r in range(rank):
            residual = right_side[r]
            other_half = as_row(system, 0.0)
            for s in range(rank):
                term = system[max(r, s) * rank + min(r, s)] * a[s]
                residual, other_half = other_half - term, residual  # two sums take turns, so that no addition waits
            moved = a[r] + (residual + other_half) * inverse_pivots[r]
            a[r] = if_less(moved, 0.0, 0.0, moved)


@helper
def _factorise(system: Any, inverse_pivots: Any, scratch: Any, rank: int, singular: float) -> None:
    """Factorise H = L D Lᵀ in place. L D goes below the diagonal of `system`, and 1 / D into `inverse_pivots`.

    A component that depends on earlier ones gets an inverse pivot of 0, and so a solution of 0. The work goes by
    columns, and two rows at a time, so that no sum waits for the one before.
    """
    l_row = scratch  # row s of L
    for s in range(rank):
        pivot = diagonal = system[s * rank + s]
        for k in range(s):
            l_row[k] = system[s * rank + k] * inverse_pivots[k]
            pivot -= l_row[k] * system[s * rank + k]
        inverse_pivots[s] = if_less(singular * diagonal + LEAST_SQUARE, pivot, 1.0 / pivot, 0.0)
        for r in range(s + 1, rank, 2):
            next_r = min(r + 1, rank - 1)  # a last row on its own is computed twice
            upper = system[r * rank + s]
            lower = system[next_r * rank + s]
            for k in range(s):
                upper -= system[r * rank + k] * l_row[k]
                lower -= system[next_r * rank + k] * l_row[k]
            system[r * rank + s] = upper
            system[next_r * rank + s] = lower


@helper
def _substitute(system: Any, right_side: Any, a: Any, inverse_pivots: Any, rank: int) -> None:
    """Solve ``L D Lᵀ a = h`` with the result of `_factorise`, forwards and then backwards. h is overwritten."""
    for r in range(rank):
        rest = right_side[r]
        for k in range(r):
            rest -= system[r * rank + k] * a[k]
        a[r] = rest * inverse_pivots[r]
        right_side[r] = rest
    for r in range(rank - 1, -1, -1):
        solved = right_side[r] * inverse_pivots[r]
        a[r] = solved
        for k in range(r):
            right_side[k] -= system[r * rank + k] * solved
