"""Kernels over entries whose `rows` (modes x entries) are rows of the factor stack."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu, Launch
from shmbridge.kernels.runtime.compiler import constant

ORDER: int = constant()
LANES: int = constant()  # threads that share an entry, each with one column
CHIP: int = constant()  # values of on-chip memory that a block sums into, or 1 if it sums straight into the output
DTYPE: Any = constant()
FUNCTION: Callable[[float, float], float] = constant()

LEAST_CHIP_BYTES, CHIP_BYTES, LEAST_STRETCH = 1 << 10, 48 << 10, 8


def mttkrp(out: Array, stack: Array, rows: Array, values: Array, mode: int, first_row: int, stretch: int) -> None:
    """Add to `out`, whose row 0 is the stack's `first_row`. Each group of lanes takes a `stretch` of the entries."""
    chip = cuda.shared.array(CHIP, DTYPE)
    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
    lane, first_column = thread % LANES, cuda.blockIdx.y * LANES
    if CHIP > 1:
        for place in range(thread, out.shape[0] * LANES, threads):
            chip[place] = 0
        cuda.syncthreads()

    start = (np.int64(cuda.blockIdx.x) * threads + thread) // LANES * stretch
    stop, column = min(start + stretch, values.size), first_column + lane
    if start < stop and column < out.shape[1]:
        run = DTYPE(0)
        for n in range(start, stop):
            term = DTYPE(values[n])
            for k in range(ORDER):
                if k != mode:
                    term *= stack[rows[k, n], column]
            run += term
            target = rows[mode, n]
            if n + 1 == stop or rows[mode, n + 1] != target:  # neighbours with one output row cost one atomic
                if CHIP > 1:
                    cuda.atomic.add(chip, (target - first_row) * LANES + lane, run)
                else:
                    cuda.atomic.add(out, (target - first_row, column), run)
                run = DTYPE(0)

    if CHIP > 1:
        cuda.syncthreads()
        for place in range(thread, out.shape[0] * LANES, threads):
            if chip[place] != 0 and first_column + place % LANES < out.shape[1]:
                cuda.atomic.add(out, (place // LANES, first_column + place % LANES), chip[place])


def lanes_for(gpu: Gpu, columns: int) -> int:
    return min(1 << (columns - 1).bit_length(), 32, gpu.block_threads)


def fits_on_chip(gpu: Gpu, out: Array) -> bool:
    return bool(len(out) * lanes_for(gpu, out.shape[1]) * out.itemsize <= CHIP_BYTES)


def chip_values(gpu: Gpu, out: Array) -> int:
    """The less a block reserves, the more blocks run at once. Powers of two keep the compiled variants few."""
    needed = len(out) * lanes_for(gpu, out.shape[1]) * out.itemsize
    return int(min(max(1 << (needed - 1).bit_length(), LEAST_CHIP_BYTES), CHIP_BYTES) // out.itemsize)


def bind_mttkrp(gpu: Gpu, out: Array, stack: Array, rows: Array, values: Array, mode: int, first_row: int) -> Launch:
    lanes, is_short = lanes_for(gpu, out.shape[1]), fits_on_chip(gpu, out)
    groups = gpu.block_threads // lanes
    # A block that sums on chip must have enough entries to pay for clearing and flushing its rows.
    least = max(LEAST_STRETCH, 2 * len(out) // groups if is_short else 0)
    blocks = gpu.blocks_for(-(-values.size // least) * lanes)
    return gpu.bind(
        mttkrp,
        (blocks, -(-out.shape[1] // lanes)),
        *(out, stack, rows, values, mode, first_row, -(-values.size // (blocks * groups))),
        ORDER=len(rows),
        LANES=lanes,
        CHIP=chip_values(gpu, out) if is_short else 1,
        DTYPE=out.dtype.type,
    )


def predict(out: Array, stack: Array, rows: Array, weights: Array) -> None:
    """The values of the model with these `weights`, in float64."""
    for n in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        total = 0.0
        for r in range(weights.size):
            term = np.float64(weights[r])
            for k in range(ORDER):
                term *= stack[rows[k, n], r]
            total += term
        out[n] = total


def weigh(model: Array, data: Array, weights: Array, corrected: int) -> None:
    """Replace each model value m by ``weight * FUNCTION(x, m)``. The first `corrected` lose that of a zero."""
    for n in range(cuda.grid(1), model.size, cuda.gridsize(1)):
        term = 0.0
        if weights[n] != 0:
            term = FUNCTION(np.float64(data[n]), model[n])
            if n < corrected:
                term -= FUNCTION(0.0, model[n])
        model[n] = weights[n] * term
