"""Compute the MTTKRP and a CP model's values on the GPU. `rows` (modes x entries) holds rows of the stack."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu, Launch
from shmbridge.kernels.runtime.compiler import constant

ORDER: int = constant()  # the number of modes
LANES: int = constant()  # how many threads share an entry, each with one column
CHIP: int = constant()  # how many values of on-chip memory a block sums into, or 1 if it sums straight into the output
DTYPE: Any = constant()  # of the output
FUNCTION: Callable[[float, float], float] = constant()  # of a datum x and the model's value m

CHIP_BYTES = 48 << 10  # the most on-chip (shared) memory that CUDA lets a block declare
LEAST_CHIP_BYTES = 1 << 10  # smaller outputs reserve this much too, and so share one compiled variant
LEAST_STRETCH = 8  # the fewest entries that are worth giving to a group of lanes
WARP = 32  # threads that a GPU runs in step


def mttkrp(out: Array, stack: Array, rows: Array, values: Array, mode: int, first_row: int, stretch: int) -> None:
    """Add the MTTKRP for `mode` to `out`, whose row 0 belongs to the stack's `first_row`.

    Each entry adds its value, times the product of its factor rows in the other modes, to its row in `mode`. A group of
    LANES threads takes `stretch` consecutive entries. The grid's second axis counts the groups of LANES columns.
    """
    chip = cuda.shared.array(CHIP, DTYPE)  # the block's own sums, as rows x LANES
    thread = cuda.threadIdx.x
    threads = cuda.blockDim.x
    lane = thread % LANES
    first_column = cuda.blockIdx.y * LANES
    if CHIP > 1:
        for place in range(thread, out.shape[0] * LANES, threads):
            chip[place] = 0
        cuda.syncthreads()

    group = (np.int64(cuda.blockIdx.x) * threads + thread) // LANES
    start = group * stretch
    stop = min(start + stretch, values.size)
    column = first_column + lane
    if start < stop and column < out.shape[1]:
        run = DTYPE(0)  # the sum of neighbours that have one output row, and so cost one atomic addition
        for n in range(start, stop):
            term = DTYPE(values[n])
            for k in range(ORDER):
                if k != mode:
                    term *= stack[rows[k, n], column]
            run += term
            target = rows[mode, n]
            if n + 1 == stop or rows[mode, n + 1] != target:
                if CHIP > 1:
                    cuda.atomic.add(chip, (target - first_row) * LANES + lane, run)
                else:
                    cuda.atomic.add(out, (target - first_row, column), run)
                run = DTYPE(0)

    if CHIP > 1:  # add the block's sums to the output
        cuda.syncthreads()
        for place in range(thread, out.shape[0] * LANES, threads):
            if chip[place] != 0 and first_column + place % LANES < out.shape[1]:
                cuda.atomic.add(out, (place // LANES, first_column + place % LANES), chip[place])


def _power_of_two_from(number: int) -> int:
    """Return the least power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def _lanes_for(gpu: Gpu, out: Array) -> int:
    """Return the constant LANES for this output."""
    return min(_power_of_two_from(out.shape[1]), WARP, gpu.block_threads)


def _bytes_on_chip(gpu: Gpu, out: Array) -> int:
    """Return how much on-chip memory a block needs to sum LANES columns of every row of `out`."""
    return int(len(out) * _lanes_for(gpu, out) * out.itemsize)


def fits_on_chip(gpu: Gpu, out: Array) -> bool:
    """Return whether `out` has few enough rows for each block to sum into on-chip memory."""
    return _bytes_on_chip(gpu, out) <= CHIP_BYTES


def chip_values(gpu: Gpu, out: Array) -> int:
    """Return the constant CHIP for an output that fits on chip.

    The less a block reserves, the more blocks run at once. Powers of two keep the compiled variants few.
    """
    reserved = max(_power_of_two_from(_bytes_on_chip(gpu, out)), LEAST_CHIP_BYTES)
    return int(min(reserved, CHIP_BYTES) // out.itemsize)


def bind_mttkrp(gpu: Gpu, out: Array, stack: Array, rows: Array, values: Array, mode: int, first_row: int) -> Launch:
    """Choose the grid and the constants of `mttkrp` for these arrays, and return its launch."""
    lanes = _lanes_for(gpu, out)
    groups_per_block = gpu.block_threads // lanes
    least_stretch = LEAST_STRETCH
    chip = 1
    if fits_on_chip(gpu, out):
        # A block that sums on chip must have enough entries to pay for clearing and flushing its rows.
        least_stretch = max(least_stretch, 2 * len(out) // groups_per_block)
        chip = chip_values(gpu, out)
    most_groups = -(-values.size // least_stretch)
    blocks = gpu.blocks_for(most_groups * lanes)
    stretch = -(-values.size // (blocks * groups_per_block))
    grid = blocks, -(-out.shape[1] // lanes)
    arguments = out, stack, rows, values, mode, first_row, stretch
    return gpu.bind(mttkrp, grid, *arguments, ORDER=len(rows), LANES=lanes, CHIP=chip, DTYPE=out.dtype.type)


def predict(out: Array, stack: Array, rows: Array, weights: Array) -> None:
    """Set ``out[n]`` to the model's value at entry n, in float64: `weights` · the product of its factor rows."""
    for n in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        total = 0.0
        for r in range(weights.size):
            term = np.float64(weights[r])
            for k in range(ORDER):
                term *= stack[rows[k, n], r]
            total += term
        out[n] = total


def weigh(model: Array, data: Array, weights: Array, corrected: int) -> None:
    """Replace each model value m by ``w f(x, m)``, where f is FUNCTION, x the datum and w the weight.

    The first `corrected` values get ``w (f(x, m) - f(0, m))``, since another sum has already counted them as zeros.
    """
    for n in range(cuda.grid(1), model.size, cuda.gridsize(1)):
        term = 0.0
        if weights[n] != 0:
            term = FUNCTION(np.float64(data[n]), model[n])
            if n < corrected:
                term -= FUNCTION(0.0, model[n])
        model[n] = weights[n] * term
