"""Multiply a sparse tensor by a factor along every mode, or every mode but one, as a Tucker model needs.

The kernel walks the tree of the sorted nonzeros. Each *level* of the tree is a mode, and each node is an index of that
mode. A *fiber* is a stretch of entries that differ only in the last level. Its *depth* is the first level at which it
differs from the fiber before.

- Going up, a node's sum over its subtree is a tensor over the levels below it. The parent's sum gets the outer product
  of that tensor with the node's factor row. At the root, this gives the core.
- Going down, a core is contracted with the factor row of each node on the path, which leaves a tensor over the levels
  below.

Those tensors are stored as rows of LANES of the last level's columns. So a core's axes are: the blocks of those
columns, the other levels from the last to the first, and the lanes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows, shifted
from shmbridge.kernels.cpu.basics.subscripts import index_at, int_at
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

COLUMNS: int = constant()  # of the last level's factor
WIDTH: int = constant()
LANES: int = constant()
PERMUTED: bool = constant()  # the entries are sorted only as `order` lists them
FAR: bool = constant()  # the factors of the last two levels are too large for the cache, so their rows are prefetched

ENTRIES_AHEAD = 24  # entries between a prefetch and its use

# The sums of siblings wait in a queue, and are added to their parent's together, which keeps that in registers.
LONGEST_QUEUE = 16

# The columns of `levels`, which has a row for each level. A level's tensors span that level and those below it.
MODE = 0
RANK = 1
FIRST = 2  # index i has its factor row at FIRST + i * STRIDE of the flat `factors`
STRIDE = 3
SIZE = 4  # the number of rows of LANES in one of the level's tensors
PLACE = 5  # the row at which the level's tensors begin, in `sums` and in `contracted`
QUEUE = 6  # how many of the level's tensors have room in `sums`

# The columns of the walk's `state`, which has a row for each level. Column j below these holds where in `factors` the
# row of this level is that multiplies the next level's waiting sum j.
_INDEX = LONGEST_QUEUE  # the index of the current node
_WAITING = LONGEST_QUEUE + 1  # how many finished sums wait in the level's queue; the one being built comes after them
_BEGUN = LONGEST_QUEUE + 2  # whether the sum being built holds anything yet
_STATE_COLUMNS = LONGEST_QUEUE + 3

CORE = -1  # the `target` that asks for the core

# The values of `memory`, which says what to do with `fiber_sums`. Those hold until the last level's factor changes.
IGNORE = 0
WRITE = 1
READ = 2


@Kernel
def chain(
    out: Rows,
    sums: Rows,
    contracted: Rows,
    fiber_sums: Rows,
    factors: NDArray[np.float64],
    last_factor: Rows,
    levels: NDArray[np.int64],
    coords: NDArray[Any],
    values: NDArray[Any],
    order: NDArray[Any],
    starts: NDArray[np.int64],
    depths: NDArray[np.uint8],
    span: tuple[int, int],
    target: int,
    memory: int,
    last_shift: int,
    out_shift: int,
    scale: float,
) -> None:
    """Multiply the fibers in `span`, with their values times `scale`, by the factors.

    If `target` is `CORE`, write to the first rows of `sums` the tensor times each mode's transposed factor.

    If `target` is a level, `contracted` must begin with a core. An entry with the value x and the index i at that level
    then adds to ``out[out_shift + i]`` x times the core contracted with the entry's factor rows at all other levels.

    - `sums` and `contracted` are otherwise scratch space, for the way up and the way down.
    - `fiber_sums` has a row for each fiber: the sum of its values times their rows of the last factor.
    - `factors` holds all factors, flat. `last_factor` is the last level's, where index i has the row `last_shift` + i.
    - `starts` has the position of each fiber's first entry, and `depths` has each fiber's depth.
    """
    last = len(levels) - 1
    inner = max(last - 1, 0)  # the level above the last
    last_position = starts[span[1]] - 1
    state = np.zeros((last + 1, _STATE_COLUMNS), np.int64)
    up = rows(sums, LANES, LANES, 0)
    down = rows(contracted, LANES, LANES, 0)
    last_indices = coords[levels[last, MODE]]
    inner_indices = coords[levels[inner, MODE]]
    inner_first = levels[inner, FIRST]
    inner_stride = levels[inner, STRIDE]
    inner_last_column = levels[inner, RANK] - 1
    last_place = levels[last, PLACE] // (COLUMNS // LANES)  # in rows of COLUMNS
    depth = 0
    for fiber in range(span[0], span[1]):
        start = int_at(starts, fiber)
        stop = int_at(starts, fiber + 1)

        # Go down through the nodes that begin with this fiber.
        entry = int_at(order, start) if PERMUTED else start
        for level in range(depth, last):
            i = index_at(coords, index_at(levels, level, MODE), entry)
            state[np.uint64(level), _INDEX] = i
            if level < target:
                _descend(down, factors, levels, level, i)

        # Walk the fiber's entries.
        slot = last_place + index_at(state, last, _WAITING)
        for block in range(COLUMNS // WIDTH):
            kept = rows(fiber_sums, COLUMNS, WIDTH, block)
            last_rows = shifted(rows(last_factor, COLUMNS, WIDTH, block), last_shift)
            if target == last:  # each entry has its own output row, and nothing goes up
                outputs = shifted(rows(out, COLUMNS, WIDTH, block), out_shift)
                from_above = rows(contracted, COLUMNS, WIDTH, block)[last_place]
                for n in range(start, stop):
                    if FAR:
                        position = min(n + ENTRIES_AHEAD, last_position)
                        later = int_at(order, position) if PERMUTED else position
                        later_inner = int_at(inner_indices, later)
                        prefetch(outputs, int_at(last_indices, later))
                        _prefetch_ends(factors, inner_first + later_inner * inner_stride, inner_last_column)
                    entry = int_at(order, n) if PERMUTED else n
                    outputs[int_at(last_indices, entry)] += from_above * (scale * values[np.uint64(entry)])
                continue

            fiber_sum = other_sum = kept[fiber] if memory == READ else as_row(last_rows, 0.0)
            if memory != READ:
                for n in range(start, stop):
                    if FAR:
                        position = min(n + ENTRIES_AHEAD, last_position)
                        later = int_at(order, position) if PERMUTED else position
                        later_inner = int_at(inner_indices, later)
                        prefetch(last_rows, int_at(last_indices, later))
                        _prefetch_ends(factors, inner_first + later_inner * inner_stride, inner_last_column)
                        if target == inner:
                            _prefetch_ends(out, (out_shift + later_inner) * inner_stride, inner_last_column)
                    entry = int_at(order, n) if PERMUTED else n
                    term = last_rows[int_at(last_indices, entry)] * (scale * values[np.uint64(entry)])
                    fiber_sum, other_sum = other_sum + term, fiber_sum  # two sums take turns, so no addition waits
                fiber_sum += other_sum
            if memory == WRITE:
                kept[fiber] = fiber_sum
            rows(sums, COLUMNS, WIDTH, block)[slot] = fiber_sum

        # Go up through the nodes that end with this fiber, but no higher than the target.
        depth = int(depths[np.uint64(fiber + 1)]) if fiber + 1 < span[1] else -1
        for level in range(last - 1, max(depth, target, 0) - 1, -1):
            if level == target:
                _add_to_output(out, index_at(state, level, _INDEX) + out_shift, up, down, levels, level)
                continue
            waiting = index_at(state, level + 1, _WAITING)
            state[np.uint64(level), np.uint64(waiting)] = _row_start(levels, level, index_at(state, level, _INDEX))
            state[np.uint64(level + 1), _WAITING] = waiting + 1
            parent_ends = depth < level
            if parent_ends or waiting + 1 == index_at(levels, level + 1, QUEUE):
                _ascend(up, factors, levels, state, level)
                state[np.uint64(level + 1), _WAITING] = 0
                state[np.uint64(level), _BEGUN] = not parent_ends


@helper
def _row_start(levels: NDArray[np.int64], level: int, i: int) -> Any:
    """Return where the factor row of the level's index i begins in the flat factors."""
    return index_at(levels, level, FIRST) + i * index_at(levels, level, STRIDE)


@helper
def _prefetch_ends(array: NDArray[Any], first: int, last_column: int) -> None:
    """Prefetch both ends of the row that begins at the flat index `first`."""
    prefetch(array, first)
    prefetch(array, first + last_column)


# The three helpers below take the level's rank four at a time, in the independent sums w, x, y and z, and then take the
# rest singly. In their formulas, r counts that rank, and m counts the rows of a tensor of the next level.


@helper
def _descend(down: Any, factors: NDArray[np.float64], levels: NDArray[np.int64], level: int, i: int) -> None:
    """Contract the level's tensor T with the factor row u of its index i: ``next level's [m] = Σᵣ T[m, r] u[r]``."""
    rank = index_at(levels, level, RANK)
    size = index_at(levels, level + 1, SIZE)
    source = shifted(down, index_at(levels, level, PLACE))
    result = shifted(down, index_at(levels, level + 1, PLACE))
    row = _row_start(levels, level, i)
    for m in range(size):
        w = x = y = z = as_row(down, 0.0)
        for r in range(0, rank - 3, 4):
            four = shifted(source, m * rank + r)
            first = row + r
            w += four[0] * factors[np.uint64(first)]
            x += four[1] * factors[np.uint64(first + 1)]
            y += four[2] * factors[np.uint64(first + 2)]
            z += four[3] * factors[np.uint64(first + 3)]
        for r in range(rank // 4 * 4, rank):
            w += source[m * rank + r] * factors[np.uint64(row + r)]
        result[m] = (w + x) + (y + z)


@helper
def _ascend(up: Any, factors: NDArray[np.float64], levels: NDArray[np.int64], state: Any, level: int) -> None:
    """Add the waiting sums Sⱼ, times their factor rows uⱼ, to their parent's: ``parent[m, r] += Σⱼ Sⱼ[m] uⱼ[r]``."""
    rank = index_at(levels, level, RANK)
    size = index_at(levels, level + 1, SIZE)
    count = index_at(state, level + 1, _WAITING)
    children = shifted(up, index_at(levels, level + 1, PLACE))
    has_begun = index_at(state, level, _BEGUN)
    queue_start = index_at(levels, level, PLACE)
    parent = shifted(up, queue_start + index_at(state, level, _WAITING) * index_at(levels, level, SIZE))
    for m in range(size):
        for r in range(0, rank - 3, 4):
            four = shifted(parent, m * rank + r)
            w = x = y = z = as_row(up, 0.0)
            if has_begun:
                w = four[0]
                x = four[1]
                y = four[2]
                z = four[3]
            for j in range(count):
                child = children[j * size + m]
                first = index_at(state, level, j) + r
                w += child * factors[np.uint64(first)]
                x += child * factors[np.uint64(first + 1)]
                y += child * factors[np.uint64(first + 2)]
                z += child * factors[np.uint64(first + 3)]
            four[0] = w
            four[1] = x
            four[2] = y
            four[3] = z
        for r in range(rank // 4 * 4, rank):
            w = parent[m * rank + r] if has_begun else as_row(up, 0.0)
            for j in range(count):
                w += children[j * size + m] * factors[np.uint64(index_at(state, level, j) + r)]
            parent[m * rank + r] = w


@helper
def _add_to_output(out: Rows, row: int, up: Any, down: Any, levels: NDArray[np.int64], level: int) -> None:
    """Contract the tensor T from above with the sum S from below: ``out[row, r] += Σₘ T[m, r] · S[m]``."""
    rank = index_at(levels, level, RANK)
    size = index_at(levels, level + 1, SIZE)
    above = shifted(down, index_at(levels, level, PLACE))
    below = shifted(up, index_at(levels, level + 1, PLACE))
    for r in range(0, rank - 3, 4):
        w = x = y = z = as_row(up, 0.0)
        for m in range(size):
            child = below[m]
            four = shifted(above, m * rank + r)
            w += four[0] * child
            x += four[1] * child
            y += four[2] * child
            z += four[3] * child
        out[np.uint64(row), np.uint64(r)] += lane_sum(w)
        out[np.uint64(row), np.uint64(r + 1)] += lane_sum(x)
        out[np.uint64(row), np.uint64(r + 2)] += lane_sum(y)
        out[np.uint64(row), np.uint64(r + 3)] += lane_sum(z)
    for r in range(rank // 4 * 4, rank):
        w = as_row(up, 0.0)
        for m in range(size):
            w += above[m * rank + r] * below[m]
        out[np.uint64(row), np.uint64(r)] += lane_sum(w)
