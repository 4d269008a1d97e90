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
from shmbridge.kernels.cpu.basics.rows import as_row, if_less, in_block, lane_sum, prefetch, rows, shifted
from shmbridge.kernels.cpu.basics.subscripts import index_at, int_at
from shmbridge.kernels.cpu.by_row.products import CHUNK_ROWS, CellRows, add_moments
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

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

_VECTOR_COUNT = 7  # the kernel's vectors of `rank` numbers, each for LANES rows
_PIECE = 4  # columns of an ordinary row that are moved at a time; every padded rank is a multiple of it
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
    columns = stack.shape[1]
    rank = shared.shape[1]
    triangle = rank * (rank + 1) // 2

    # Cut all scratch space from one aligned array, since a vector across two cache lines takes twice as long to load.
    moments_start = CHUNK_ROWS * columns
    lanes_start = moments_start + (columns + 1) * columns
    lane_rows = 2 * triangle + (1 + _VECTOR_COUNT + rank) * rank + 3
    scratch = np.empty(lanes_start + lane_rows * LANES + _CACHE_LINE // 8)
    for t in range(scratch.size):
        scratch[np.uint64(t)] = 0.0
    chunk = scratch[-np.int64(scratch.ctypes.data) % _CACHE_LINE // 8 :]
    one_rows_moments = chunk[moments_start:]

    # These views are of ordinary rows.
    chunk_rows = rows(chunk, columns, _PIECE, 0)
    stack_rows = rows(stack, columns, _PIECE, 0)
    variance_rows = rows(variances, columns, _PIECE, 0)

    # These are of whole matrices of moments, a piece at a time.
    pieces = (columns + 1) * columns // _PIECE
    moment_pieces = rows(one_rows_moments, _PIECE, _PIECE, 0)
    kind_pieces = rows(by_kind, _PIECE, _PIECE, 0)
    received_pieces = rows(received, _PIECE, _PIECE, 0)

    # These have a lane for each problem. Each begins where the one before ends.
    moments = rows(chunk[lanes_start:], LANES, LANES, 0)  # G and q, packed, and not yet multiplied by the sign
    new_gram = shifted(moments, triangle + rank)  # packed
    b = shifted(new_gram, triangle)
    right_side = shifted(b, rank)  # h
    a = shifted(right_side, rank)
    inverse_pivots = shifted(a, rank)
    v = shifted(inverse_pivots, rank)
    column_sums = shifted(v, rank)
    variance_sums = shifted(column_sums, rank)
    system = shifted(variance_sums, rank)  # H, as rank x rank
    lane_strengths = shifted(system, rank * rank)
    lane_shares = shifted(lane_strengths, 1)
    lane_is_used = shifted(lane_shares, 1)

    # Element t of the packed moments is element `sources[t]` of one row's moments.
    sources = np.empty(triangle + rank, np.int64)
    for r in range(rank):
        sources[np.uint64(triangle + r)] = columns * columns + r
        for s in range(r + 1):
            sources[np.uint64(_row_start(r) + s)] = s * columns + r

    lane_kinds = np.empty(LANES, np.int64)
    for lane in range(LANES):
        lane_kinds[lane] = _NO_KIND

    inner = model_squares = added_error = trace = as_row(moments, 0.0)
    log_variances = 0.0

    for first in range(0, len(plan), LANES):
        count = min(LANES, len(plan) - first)

        # Load each row into its lane. If no lane's system changes, the last factorisation serves again.
        systems_changed = False
        for lane in range(count):
            i = index_at(plan, first + lane, ROW)
            kind = index_at(plan, first + lane, KIND)
            first_received = index_at(plan, first + lane, FIRST_RECEIVED)
            end_received = index_at(plan, first + lane, END_RECEIVED)
            later = index_at(plan, min(first + lane + LANES, len(plan) - 1), ROW)
            for block in range(columns // _PIECE):
                sum_rows = rows(sums, columns, _PIECE, block)
                prefetch(sum_rows, later)
                prefetch(in_block(stack_rows, block), first_row + later)
                if SPREADS:
                    prefetch(in_block(variance_rows, block), first_row + later)
                in_block(chunk_rows, block)[0] = as_row(chunk_rows, drain(sum_rows, sums.shape, i))
            for r in range(rank):
                b[r, lane] = chunk_rows[0, r]
            if nonneg or proximal.size:
                for r in range(rank):
                    a[r, lane] = stack_rows[first_row + i, r]

            if SPREADS and lane_strengths[0, lane] != strengths[i]:
                lane_strengths[0, lane] = strengths[i]
                systems_changed = True
            if shares.size and lane_shares[0, lane] != shares[i]:
                lane_shares[0, lane] = shares[i]
                systems_changed = True

            span = int_at(starts, i), int_at(starts, i + 1)
            has_only_its_kind = first_received == end_received and span[0] == span[1]
            if has_only_its_kind and lane_kinds[lane] == kind:
                continue
            lane_kinds[lane] = kind if has_only_its_kind else _NO_KIND
            systems_changed = True
            for t in range(pieces):
                moment_pieces[t] = kind_pieces[kind * pieces + t]
            for j in range(first_received, end_received):
                for t in range(pieces):
                    moment_pieces[t] += received_pieces[j * pieces + t]
            constants = OTHERS, LOOKAHEAD, SPREADS, WEIGHTED
            add_moments(one_rows_moments, chunk, stack, variances, cells, cell_weights, span, constants)
            for t in range(triangle + rank):
                moments[t, lane] = moment_pieces[0, int_at(sources, t)]
        for lane in range(LANES):
            lane_is_used[0, lane] = 1.0 if lane < count else 0.0

        # Build H and h, and solve.
        strength = lane_strengths[0]
        share = lane_shares[0]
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
        is_used = lane_is_used[0]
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
            stack_row = first_row + index_at(plan, first + lane, ROW)
            product = 1.0
            for r in range(rank):
                stack_rows[stack_row, r] = a[r, lane]
                if stack.itemsize < 8:  # the totals are of the rows as they were rounded
                    a[r, lane] = stack_rows[stack_row, r]
                if SPREADS:
                    variance = v[r, lane]
                    variance_rows[stack_row, r] = variance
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
