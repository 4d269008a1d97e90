"""Kernels that walk coordinates in place, in either layout and any order.

All factors are stacked in one matrix: index i of mode k is its row ``shifts[k] + i``.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.compiler import Kernel, constant, helper
from shmbridge.kernels.cpu.rows import blocks, filled, prefetch, rows, shifted, total
from shmbridge.tensor.model import Matrix

COLUMNS: int = constant()
LOOKAHEAD: int = constant()  # nonzeros between a prefetch and its use; 0 for no prefetch
FILTERED: bool = constant()
RUNS: bool = constant()

BATCH = 2048


@helper
def index(coords: NDArray[Any], mode: int, position: int) -> Any:
    """Unsigned subscripts spare Numba's test for negative ones."""
    return np.int64(coords[np.uint64(mode), np.uint64(position)])


def output_first(mode: int, order: int) -> tuple[int, ...]:
    """The `modes` argument of `mttkrp`."""
    return (mode, *(other for other in range(order) if other != mode))


@Kernel
def mttkrp(
    out: Matrix,
    stack: Matrix,
    coords: NDArray[Any],
    values: NDArray[Any],
    scale: float,
    modes: tuple[int, ...],
    shifts: tuple[int, ...],
    entries: tuple[int, int],
    targets: tuple[int, int],
) -> None:
    """Add the MTTKRP of `entries` to `out`; if FILTERED, only for the output indices within `targets`.

    ``modes[0]`` is the output's mode, and ``shifts[0]`` leads into `out`; the other modes follow.
    With RUNS, neighbours that share an output row are summed in registers, and do not wait on each other's stores.
    """
    picks = np.empty(BATCH + LOOKAHEAD if FILTERED else 0, np.int64)
    for batch in range(entries[0], entries[1], BATCH):
        count = min(BATCH, entries[1] - batch)
        if FILTERED:
            count = _pick(picks, coords, modes[0], batch, count, targets)
        for block in range(blocks(COLUMNS)):
            sums, factors = shifted(rows(out, COLUMNS, block), shifts[0]), rows(stack, COLUMNS, block)
            run, current = filled(0.0, COLUMNS), index(coords, modes[0], batch)
            if FILTERED and count:
                current = index(coords, modes[0], picks[0])
            for i in range(count):
                n = picks[np.uint64(i)] if FILTERED else batch + i
                if LOOKAHEAD:
                    ahead = picks[np.uint64(i + LOOKAHEAD)] if FILTERED else min(n + LOOKAHEAD, entries[1] - 1)
                    prefetch(sums, index(coords, modes[0], ahead))
                    for k in range(1, len(modes)):
                        prefetch(shifted(factors, shifts[k]), index(coords, modes[k], ahead))
                row = filled(scale * values[np.uint64(n)], COLUMNS)
                for k in range(1, len(modes)):
                    row *= shifted(factors, shifts[k])[index(coords, modes[k], n)]
                target = index(coords, modes[0], n)
                if not RUNS:
                    sums[target] += row
                    continue
                if target != current:
                    sums[current] += run
                    run, current = filled(0.0, COLUMNS), target
                run += row
            if RUNS and count:
                sums[current] += run


@helper
def _pick(picks: Any, coords: NDArray[Any], mode: int, start: int, count: int, targets: tuple[int, int]) -> int:
    """List the positions whose index is within `targets`, with no branch to mispredict; pad for the look-ahead."""
    found = 0
    for n in range(start, start + count):
        picks[np.uint64(found)] = n
        found += int(np.uint64(index(coords, mode, n) - targets[0]) < np.uint64(targets[1] - targets[0]))
    for spare in range(found, found + picks.size - BATCH):
        picks[spare] = picks[0]
    return found


@Kernel
def predict(out: NDArray[np.float64], stack: Matrix, coords: NDArray[Any], shifts: tuple[int, ...], start: int) -> None:
    """The model's values at the coordinates from `start` on, one for each element of `out`."""
    for block in range(blocks(COLUMNS)):
        factors = rows(stack, COLUMNS, block)
        for i in range(out.size):
            row = filled(1.0, COLUMNS)
            for k in range(len(shifts)):
                if LOOKAHEAD:
                    prefetch(factors, shifts[k] + index(coords, k, start + min(i + LOOKAHEAD, out.size - 1)))
                row *= shifted(factors, shifts[k])[index(coords, k, start + i)]
            out[i] = total(row) + (out[i] if block else 0.0)
