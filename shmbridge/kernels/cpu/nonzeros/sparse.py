"""Compute the MTTKRP and a CP model's values from coordinates as they are stored, in either layout and any order.

A *fiber* is a stretch of consecutive entries that have the same indices in some modes, its *head*. The modes that vary
within it are its *tail*. A *run* is a stretch of consecutive entries that add to the same output row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.elementary import sum_of_logs
from shmbridge.kernels.cpu.basics.matrices import BATCH, Rows
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows, shifted
from shmbridge.kernels.cpu.basics.subscripts import index_at, int_at
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

VALUES_AHEAD = 512  # a page of float64, at whose end the processor's own prefetching stops
RUNS_AHEAD = 16  # runs between a prefetch and its use
WIDEST_FOR_TWO_SUMS = 32  # columns; a wider row has enough vectors of its own to hide the latency of additions

# Which columns are computed.
COLUMNS: int = constant()
WIDTH: int = constant()
BLOCKS: int = constant()  # how many blocks of that width, from `first_block` on

# What is walked.
FIBERS: bool = constant()  # `span` counts fibers, and each head's rows are read once; otherwise `span` counts entries
TAIL: int = constant()  # how many of the modes after the first are read for each entry; the rest are the head
FILTERED: bool = constant()  # only the entries whose output index is within `targets` count
RUNS: bool = constant()  # a run is summed in registers, and added to the output once

# How the modes of a head share work. A first pass sums each fiber over its tail, and each of those modes then walks the
# fibers' sums in place of the entries. If the entries are not sorted by fiber, each has its fiber's number instead.
INTO_FIBERS: bool = constant()  # the first pass: `out` has a row per fiber, and the head's factors are left out
INTO_NUMBERS: bool = constant()  # the same by number: `numbers` are the first mode's indices, `products` its factor
FROM_FIBERS: bool = constant()  # the second pass: `values` are such rows
BY_NUMBER: bool = constant()  # the head's modes are left out, and `numbers` gives their row of `products` instead

# What multiplies an entry's product of rows.
SCALED: bool = constant()  # its value is multiplied by `scale`
RATIOS: bool = constant()  # its value is divided by the model's there; this needs WIDTH == COLUMNS
LOGS: bool = constant()  # with RATIOS, the Poisson loss's sums of logarithms are returned too

# What is prefetched. A far matrix is one that is too large for the cache.
LOOKAHEAD: int = constant()  # entries between a prefetch and its use
FAR: int = constant()  # how many of the modes after the first have far factors
FAR_OUTPUT: bool = constant()
FAR_PRODUCTS: bool = constant()
NEXT_OUTPUTS: bool = constant()  # runs go through nearly every row in order, so one prefetch for each run is enough


@Kernel
def mttkrp(
    out: Rows,
    out_shift: int,
    stack: Rows,
    weights: Rows,
    coords: NDArray[Any],
    values: NDArray[Any],
    starts: NDArray[np.int64],
    heads: NDArray[Any],
    numbers: NDArray[np.uint16],
    products: Rows,
    modes: tuple[int, ...],
    shifts: tuple[int, ...],
    span: tuple[int, int],
    targets: tuple[int, int],
    scale: float,
    guard: float,
    epsilon: float,
    first_block: int,
) -> tuple[float, float]:
    """Add to `out` the MTTKRP of the entries in `span`, for the mode ``modes[0]``.

    An entry with the value x and the index i in that mode does ``out[out_shift + i] += x p``, where p is the
    elementwise product of its factor rows in the other modes. The module's constants choose among ways to do so.

    With RATIOS, p includes the model's `weights`, and x is replaced by x / m, where m is the model's value plus
    `guard`. LOGS then returns the sums of ``x log(m)`` and of ``x log(m + epsilon)``. Otherwise both sums are 0.

    - `modes` lists the output's mode, then the tail with its far modes first, then the head. `shifts` has their order.
    - `starts` has the position of each fiber's first entry, and `heads` (modes x fibers) has the fibers' indices.
    - `numbers` has each entry's row of `products`, which is the Khatri-Rao product of the head's factors.
    - `targets` is the range of output indices for FILTERED.

    Arguments that the constants do not call for are not read.
    """
    if FILTERED:
        picks = np.empty(BATCH + LOOKAHEAD, np.int64)
    if LOGS:
        # Logarithms are taken of many values at once, so that they vectorise. Until then, x and m wait here.
        waiting_data = np.empty(2 * BATCH)
        waiting_model = np.empty(2 * BATCH)
    waiting = 0
    logs = 0.0
    padded_logs = 0.0
    end = starts[span[1]] if FIBERS else span[1]
    output_indices = numbers if INTO_NUMBERS else coords[modes[0]]
    for step in range(BLOCKS):
        block = first_block + step
        sums = shifted(rows(out, COLUMNS, WIDTH, block), out_shift)
        factors = rows(stack, COLUMNS, WIDTH, block)
        head_products = rows(products, COLUMNS, WIDTH, block)
        own_factor = head_products if INTO_NUMBERS else shifted(factors, shifts[0])  # that of the output's mode
        zero = as_row(sums, 0.0)
        weight_row = rows(weights, COLUMNS, WIDTH, block)[0] if RATIOS else as_row(sums, 1.0)

        # Without FIBERS, each BATCH of entries takes the place of a fiber, and has no head.
        for fiber in range(span[0], span[1], 1 if FIBERS else BATCH):
            start = starts[np.uint64(fiber)] if FIBERS else fiber
            count = starts[np.uint64(fiber + 1)] - start if FIBERS else min(BATCH, span[1] - start)
            lookahead = min(LOOKAHEAD, end - start - count)  # never past the last entry
            if FILTERED:
                count = _pick(picks, output_indices, start, count, targets)
            head = weight_row
            for k in range(1 + TAIL, len(modes)):
                head *= shifted(factors, shifts[k])[index_at(heads, modes[k], fiber)]
            run = other_run = zero
            current = int_at(output_indices, picks[0] if FILTERED and count else start)  # the run's output index

            for i in range(count):
                n = picks[np.uint64(i)] if FILTERED else start + i

                # Prefetch what a later entry will need.
                later = picks[np.uint64(i + LOOKAHEAD)] if FILTERED else n + lookahead
                if (FAR or FAR_OUTPUT or NEXT_OUTPUTS) and not FROM_FIBERS:
                    prefetch(values, n + VALUES_AHEAD)
                if FAR_OUTPUT:
                    prefetch(sums, int_at(output_indices, later))
                    if RATIOS:
                        prefetch(own_factor, int_at(output_indices, later))
                if FAR:  # even an empty loop takes time to compile
                    for k in range(1, 1 + FAR):
                        prefetch(shifted(factors, shifts[k]), index_at(coords, modes[k], later))
                if FAR_PRODUCTS:
                    prefetch(head_products, int_at(numbers, later))

                # Multiply the entry's factor rows.
                row = as_row(sums, 1.0) if INTO_FIBERS else head
                if BY_NUMBER:
                    row *= head_products[int_at(numbers, n)]
                for k in range(1, 1 + TAIL):
                    row *= shifted(factors, shifts[k])[index_at(coords, modes[k], n)]

                # Find its output index.
                if INTO_FIBERS:
                    target = current
                elif TAIL or RUNS or FILTERED or not FAR_OUTPUT:
                    target = int_at(output_indices, n)
                else:
                    # So short a loop stalls on a processor whose loads wait for the address of the last store.
                    # Reading the index one entry early avoids that.
                    target = current
                    current = int_at(output_indices, min(n + 1, end - 1))

                # Multiply by its value.
                if FROM_FIBERS:
                    row *= rows(values, COLUMNS, WIDTH, block)[n]
                else:
                    x = scale * values[np.uint64(n)] if SCALED else values[np.uint64(n)]
                    if RATIOS:
                        left_out = head * own_factor[target] if INTO_FIBERS else own_factor[target]
                        m = lane_sum(row * left_out) + guard
                        if LOGS:
                            waiting_data[np.uint64(waiting + i)] = x
                            waiting_model[np.uint64(waiting + i)] = m
                        row *= x / m
                    else:
                        row *= x

                # Add the result to the run, or straight to the output.
                if INTO_FIBERS and WIDTH <= WIDEST_FOR_TWO_SUMS:
                    run, other_run = other_run + row, run  # two sums take turns, so that no addition waits
                elif INTO_FIBERS or RUNS:
                    if target != current:
                        sums[current] += run
                        run = zero
                        current = target
                        if NEXT_OUTPUTS:
                            prefetch(sums, target + RUNS_AHEAD)
                            if RATIOS:
                                prefetch(own_factor, target + RUNS_AHEAD)
                    run += row
                else:
                    sums[target] += row

            if INTO_FIBERS:
                sums[fiber] = (run + other_run) * weight_row
            elif RUNS and count:
                sums[current] += run

            if LOGS:
                waiting += count
                next_fiber = fiber + (1 if FIBERS else BATCH)
                if waiting >= BATCH or next_fiber >= span[1]:
                    logs += sum_of_logs(waiting_data, waiting_model, waiting, 0.0)
                    padded_logs += sum_of_logs(waiting_data, waiting_model, waiting, epsilon)
                    waiting = 0
    return logs, padded_logs


@helper
def _pick(picks: Any, indices: NDArray[Any], start: int, count: int, targets: tuple[int, int]) -> int:
    """List in `picks` which of `count` positions from `start` on have their index in `targets`. Return how many do.

    The list is padded with its first position, so that looking ahead in it is safe.
    """
    found = 0
    for n in range(start, start + count):
        # Every position is written, and only a match is kept. That leaves no branch to mispredict.
        picks[np.uint64(found)] = n
        offset = np.uint64(int_at(indices, n) - targets[0])  # an index below the range wraps around to a huge offset
        found += int(offset < np.uint64(targets[1] - targets[0]))
    for spare in range(found, found + picks.size - BATCH):
        picks[spare] = picks[0]
    return found


@Kernel
def predict(out: NDArray[np.float64], stack: Rows, coords: NDArray[Any], shifts: tuple[int, ...], start: int) -> None:
    """Set ``out[i]`` to the model's value at the entry ``start + i``: the sum of the product of its factor rows."""
    for block in range(COLUMNS // WIDTH):
        factors = rows(stack, COLUMNS, WIDTH, block)
        for i in range(out.size):
            row = as_row(factors, 1.0)
            for k in range(len(shifts)):
                if LOOKAHEAD:
                    later = start + min(i + LOOKAHEAD, out.size - 1)
                    prefetch(factors, shifts[k] + index_at(coords, k, later))
                row *= shifted(factors, shifts[k])[index_at(coords, k, start + i)]
            out[i] = lane_sum(row) + (out[i] if block else 0.0)
