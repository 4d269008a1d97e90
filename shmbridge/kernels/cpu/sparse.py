"""Kernels that walk coordinates in place, in either layout and any order.

All factors are stacked in one matrix: index i of a mode is its row ``shift + i``.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.logarithm import sum_of_logs
from shmbridge.kernels.cpu.matrices import BATCH, Rows
from shmbridge.kernels.cpu.rows import filled, prefetch, rows, shifted, total
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

NEXT_VALUES = 512  # a page ahead, where the processor's own prefetching stops
NEXT_ROWS = 16  # runs between a prefetch and its use

COLUMNS: int = constant()
WIDTH: int = constant()
BLOCKS: int = constant()  # of that width, from `first_block` on
LOOKAHEAD: int = constant()  # entries between a prefetch and its use
FAR: int = constant()  # how many of the modes after the first are prefetched
FAR_OUTPUT: bool = constant()
NEXT_OUTPUTS: bool = constant()  # runs go through nearly every row in order, so one prefetch for each is enough
TAIL: int = constant()  # how many of the modes after the first vary within a fiber; the others are its head
FIBERS: bool = constant()  # `span` counts the fibers of `starts`, whose heads are read once; otherwise entries
INTO_FIBERS: bool = constant()  # the output has a row per fiber, and leaves out the head's factors
FROM_FIBERS: bool = constant()  # the values are such rows
BY_NUMBER: bool = constant()  # the head's modes are left out, and `numbers` gives their row of `products` instead
INTO_NUMBERS: bool = constant()  # the first mode is the whole head: `numbers` are its indices, `products` its factor
FAR_PRODUCTS: bool = constant()
FILTERED: bool = constant()  # only entries whose output index is within `targets` count
RUNS: bool = constant()  # neighbours that share an output row are summed in registers
SCALED: bool = constant()
RATIOS: bool = constant()  # each value is divided by the model's there; needs WIDTH == COLUMNS
LOGS: bool = constant()


@helper
def index(coords: NDArray[Any], mode: int, position: int) -> Any:
    """Unsigned subscripts spare Numba's test for negative ones."""
    return np.int64(coords[np.uint64(mode), np.uint64(position)])


@helper
def at(indices: NDArray[Any], position: int) -> Any:
    return np.int64(indices[np.uint64(position)])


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
    """Add to `out` the MTTKRP of `span`, for the mode ``modes[0]``. The module's constants choose how.

    With RATIOS the model has the `weights`, and `guard` is added to its values. LOGS then returns the sums of
    ``x log(m)`` and of ``x log(m + epsilon)``.
    """
    picks = np.empty(BATCH + LOOKAHEAD if FILTERED else 0, np.int64)
    data, model = np.empty(2 * BATCH if LOGS else 0), np.empty(2 * BATCH if LOGS else 0)
    waiting, logs, padded_logs = 0, 0.0, 0.0
    end = starts[span[1]] if FIBERS else span[1]
    outputs = numbers if INTO_NUMBERS else coords[modes[0]]
    for step in range(BLOCKS):
        block = first_block + step
        sums, factors = shifted(rows(out, COLUMNS, WIDTH, block), out_shift), rows(stack, COLUMNS, WIDTH, block)
        numbered, zero = rows(products, COLUMNS, WIDTH, block), filled(sums, 0.0)
        own = numbered if INTO_NUMBERS else shifted(factors, shifts[0])
        unit = rows(weights, COLUMNS, WIDTH, block)[0] if RATIOS else filled(sums, 1.0)
        for fiber in range(span[0], span[1], 1 if FIBERS else BATCH):
            start = starts[np.uint64(fiber)] if FIBERS else fiber
            count = starts[np.uint64(fiber + 1)] - start if FIBERS else min(BATCH, span[1] - start)
            lead = min(LOOKAHEAD, end - start - count)
            if FILTERED:
                count = _pick(picks, outputs, start, count, targets)
            head = unit
            for k in range(1 + TAIL, len(modes)):
                head *= shifted(factors, shifts[k])[index(heads, modes[k], fiber)]
            run = other_run = zero
            current = at(outputs, picks[0] if FILTERED and count else start)

            for i in range(count):
                n = picks[np.uint64(i)] if FILTERED else start + i
                ahead = picks[np.uint64(i + LOOKAHEAD)] if FILTERED else n + lead
                if (FAR or FAR_OUTPUT or NEXT_OUTPUTS) and not FROM_FIBERS:
                    prefetch(values, n + NEXT_VALUES)
                if FAR_OUTPUT:
                    prefetch(sums, at(outputs, ahead))
                    if RATIOS:
                        prefetch(own, at(outputs, ahead))
                for k in range(1, 1 + FAR):
                    prefetch(shifted(factors, shifts[k]), index(coords, modes[k], ahead))
                if FAR_PRODUCTS:
                    prefetch(numbered, at(numbers, ahead))

                row = filled(sums, 1.0) if INTO_FIBERS else head
                if BY_NUMBER:
                    row *= numbered[at(numbers, n)]
                for k in range(1, 1 + TAIL):
                    row *= shifted(factors, shifts[k])[index(coords, modes[k], n)]
                if INTO_FIBERS:
                    target = current
                elif TAIL or RUNS or FILTERED or not FAR_OUTPUT:
                    target = at(outputs, n)
                else:  # so short a loop stalls on a processor whose loads wait for the last store's address
                    target, current = current, at(outputs, min(n + 1, end - 1))
                if FROM_FIBERS:
                    row *= rows(values, COLUMNS, WIDTH, block)[n]
                else:
                    value = scale * values[np.uint64(n)] if SCALED else values[np.uint64(n)]
                    if RATIOS:
                        m = total(row * (head * own[target] if INTO_FIBERS else own[target])) + guard
                        if LOGS:
                            data[np.uint64(waiting + i)], model[np.uint64(waiting + i)] = value, m
                        row *= value / m
                    else:
                        row *= value

                if INTO_FIBERS and WIDTH <= 32:  # two chains hide the latency of the additions
                    run, other_run = other_run + row, run
                elif INTO_FIBERS or RUNS:
                    if target != current:
                        sums[current] += run
                        run, current = zero, target
                        if NEXT_OUTPUTS:
                            prefetch(sums, target + NEXT_ROWS)
                            if RATIOS:
                                prefetch(own, target + NEXT_ROWS)
                    run += row
                else:
                    sums[target] += row

            if INTO_FIBERS:
                sums[fiber] = (run + other_run) * unit
            elif RUNS and count:
                sums[current] += run
            waiting += count
            if LOGS and (waiting >= BATCH or fiber + (1 if FIBERS else BATCH) >= span[1]):
                logs += sum_of_logs(data, model, waiting, 0.0)
                padded_logs += sum_of_logs(data, model, waiting, epsilon)
                waiting = 0
    return logs, padded_logs


@helper
def _pick(picks: Any, outputs: NDArray[Any], start: int, count: int, targets: tuple[int, int]) -> int:
    """List the positions whose index is within `targets`, with no branch to mispredict; pad for the look-ahead."""
    found = 0
    for n in range(start, start + count):
        picks[np.uint64(found)] = n
        found += int(np.uint64(at(outputs, n) - targets[0]) < np.uint64(targets[1] - targets[0]))
    for spare in range(found, found + picks.size - BATCH):
        picks[spare] = picks[0]
    return found


@Kernel
def predict(out: NDArray[np.float64], stack: Rows, coords: NDArray[Any], shifts: tuple[int, ...], start: int) -> None:
    """The model's values at the coordinates from `start` on, one for each element of `out`."""
    for block in range(COLUMNS // WIDTH):
        factors = rows(stack, COLUMNS, WIDTH, block)
        for i in range(out.size):
            row = filled(factors, 1.0)
            for k in range(len(shifts)):
                if LOOKAHEAD:
                    prefetch(factors, shifts[k] + index(coords, k, start + min(i + LOOKAHEAD, out.size - 1)))
                row *= shifted(factors, shifts[k])[index(coords, k, start + i)]
            out[i] = total(row) + (out[i] if block else 0.0)
