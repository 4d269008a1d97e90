"""A sparse tensor times a factor along every mode, or every mode but one: a walk over the tree of its sorted nonzeros.

Each level of the tree is a mode. A fiber is a run of entries that differ only in the last level, and its depth is the
first level at which it differs from the fiber before. A node's sum over its subtree is a tensor over the levels below,
and its parent gets the outer product of that with the node's factor row.

Those tensors are rows of `LANES` of the last level's columns. So a core's axes are: the blocks of those columns, the
other levels from the last to the first, and the lanes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.rows import filled, prefetch, rows, shifted, total
from shmbridge.kernels.cpu.sparse import at, index
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

LONGEST_QUEUE = 16  # of siblings that are added to their parent together, which keeps its sums in registers
AHEAD = 24  # entries between a prefetch and its use
MODE, RANK, FIRST, STRIDE, SIZE, PLACE, QUEUE = range(7)  # the columns of `levels`
_INDEX, _WAITING, _BEGUN = range(LONGEST_QUEUE, LONGEST_QUEUE + 3)  # of a level's state, after its waiting nodes' rows
CORE = -1  # as a target
IGNORE, WRITE, READ = range(3)  # what to do with the fibers' sums

COLUMNS: int = constant()
WIDTH: int = constant()
LANES: int = constant()
PERMUTED: bool = constant()  # the entries are sorted only as `order` lists them
FAR: bool = constant()  # the last two levels' rows are prefetched


@Kernel
def chain(
    out: Rows,
    sums: Rows,
    folded: Rows,
    fiber_sums: Rows,
    factors: NDArray[np.float64],
    leaves: Rows,
    levels: NDArray[np.int64],
    coords: NDArray[Any],
    values: NDArray[Any],
    order: NDArray[Any],
    starts: NDArray[np.int64],
    depths: NDArray[np.uint8],
    span: tuple[int, int],
    target: int,
    memory: int,
    leaf_shift: int,
    out_shift: int,
    scale: float,
) -> None:
    """With the target `CORE`, write the core of the fibers in `span` to the first rows of `sums`.

    With a level as the `target`, `folded` begins with a core. Each entry is then multiplied by that and by the other
    levels' factors, and added to its row of `out`.

    Index i of a level has its row at ``FIRST + i * STRIDE`` of the flat `factors`. A level's tensor has `SIZE` rows, at
    its `PLACE` in `folded`. In `sums`, there is room for the `QUEUE` of them.
    """
    last, end = len(levels) - 1, starts[span[1]] - 1
    state, inner = np.zeros((last + 1, LONGEST_QUEUE + 3), np.int64), max(last - 1, 0)
    up, down = rows(sums, LANES, LANES, 0), rows(folded, LANES, LANES, 0)
    indices, inner_indices = coords[levels[last, MODE]], coords[levels[inner, MODE]]
    first, stride, reach = levels[inner, FIRST], levels[inner, STRIDE], levels[inner, RANK] - 1
    place, depth = levels[last, PLACE] // (COLUMNS // LANES), 0
    for fiber in range(span[0], span[1]):
        start, stop = at(starts, fiber), at(starts, fiber + 1)
        entry = at(order, start) if PERMUTED else start
        for level in range(depth, last):
            i = index(coords, _of(levels, level, MODE), entry)
            state[np.uint64(level), _INDEX] = i
            if level < target:
                _descend(down, factors, levels, level, i)

        slot = place + _of(state, last, _WAITING)
        for block in range(COLUMNS // WIDTH):
            kept = rows(fiber_sums, COLUMNS, WIDTH, block)
            leaf = shifted(rows(leaves, COLUMNS, WIDTH, block), leaf_shift)
            if target == last:
                outputs, run = (
                    shifted(rows(out, COLUMNS, WIDTH, block), out_shift),
                    rows(folded, COLUMNS, WIDTH, block)[place],
                )
                for n in range(start, stop):
                    if FAR:
                        ahead = at(order, min(n + AHEAD, end)) if PERMUTED else min(n + AHEAD, end)
                        prefetch(outputs, at(indices, ahead))
                        _prefetch_row(factors, first + at(inner_indices, ahead) * stride, reach)
                    entry = at(order, n) if PERMUTED else n
                    outputs[at(indices, entry)] += run * (scale * values[np.uint64(entry)])
                continue
            run = other_run = kept[fiber] if memory == READ else filled(leaf, 0.0)
            if memory != READ:
                for n in range(start, stop):
                    if FAR:
                        ahead = at(order, min(n + AHEAD, end)) if PERMUTED else min(n + AHEAD, end)
                        prefetch(leaf, at(indices, ahead))
                        _prefetch_row(factors, first + at(inner_indices, ahead) * stride, reach)
                        if target == inner:
                            _prefetch_row(out, (out_shift + at(inner_indices, ahead)) * stride, reach)
                    entry = at(order, n) if PERMUTED else n
                    # Two chains hide the latency of the additions.
                    run, other_run = other_run + leaf[at(indices, entry)] * (scale * values[np.uint64(entry)]), run
                run += other_run
            if memory == WRITE:
                kept[fiber] = run
            rows(sums, COLUMNS, WIDTH, block)[slot] = run

        depth = int(depths[np.uint64(fiber + 1)]) if fiber + 1 < span[1] else -1
        for level in range(last - 1, max(depth, target, 0) - 1, -1):
            if level == target:
                _into_row(out, _of(state, level, _INDEX) + out_shift, up, down, levels, level)
                continue
            waiting = _of(state, level + 1, _WAITING)
            row = _of(levels, level, FIRST) + _of(state, level, _INDEX) * _of(levels, level, STRIDE)
            state[np.uint64(level), np.uint64(waiting)], state[np.uint64(level + 1), _WAITING] = row, waiting + 1
            if depth < level or waiting + 1 == _of(levels, level + 1, QUEUE):
                _ascend(up, factors, levels, state, level)
                state[np.uint64(level + 1), _WAITING], state[np.uint64(level), _BEGUN] = 0, depth >= level


@helper
def _of(table: NDArray[np.int64], level: int, column: int) -> Any:
    return table[np.uint64(level), np.uint64(column)]


@helper
def _prefetch_row(array: NDArray[Any], first: int, reach: int) -> None:
    prefetch(array, first)
    prefetch(array, first + reach)


@helper
def _descend(down: Any, factors: NDArray[np.float64], levels: NDArray[np.int64], level: int, i: int) -> None:
    """Multiply what is left of the core by the node's factor row."""
    rank, size = _of(levels, level, RANK), _of(levels, level + 1, SIZE)
    source, result = shifted(down, _of(levels, level, PLACE)), shifted(down, _of(levels, level + 1, PLACE))
    row = _of(levels, level, FIRST) + i * _of(levels, level, STRIDE)
    for m in range(size):
        w = x = y = z = filled(down, 0.0)
        for a in range(0, rank - 3, 4):
            some, p = shifted(source, m * rank + a), row + a
            w, x = w + some[0] * factors[np.uint64(p)], x + some[1] * factors[np.uint64(p + 1)]
            y, z = y + some[2] * factors[np.uint64(p + 2)], z + some[3] * factors[np.uint64(p + 3)]
        for a in range(rank & ~3, rank):
            w += source[m * rank + a] * factors[np.uint64(row + a)]
        result[m] = (w + x) + (y + z)


@helper
def _ascend(up: Any, factors: NDArray[np.float64], levels: NDArray[np.int64], state: Any, level: int) -> None:
    """Add the sums that are waiting, each times its factor row, to their parent's."""
    rank, size, count = _of(levels, level, RANK), _of(levels, level + 1, SIZE), _of(state, level + 1, _WAITING)
    source, has_begun = shifted(up, _of(levels, level + 1, PLACE)), _of(state, level, _BEGUN)
    parent = shifted(up, _of(levels, level, PLACE) + _of(state, level, _WAITING) * _of(levels, level, SIZE))
    for m in range(size):
        for a in range(0, rank - 3, 4):
            some = shifted(parent, m * rank + a)
            w = x = y = z = filled(up, 0.0)
            if has_begun:
                w, x, y, z = some[0], some[1], some[2], some[3]
            for j in range(count):
                child, p = source[j * size + m], _of(state, level, j) + a
                w, x = w + child * factors[np.uint64(p)], x + child * factors[np.uint64(p + 1)]
                y, z = y + child * factors[np.uint64(p + 2)], z + child * factors[np.uint64(p + 3)]
            some[0], some[1], some[2], some[3] = w, x, y, z
        for a in range(rank & ~3, rank):
            w = parent[m * rank + a] if has_begun else filled(up, 0.0)
            for j in range(count):
                w += source[j * size + m] * factors[np.uint64(_of(state, level, j) + a)]
            parent[m * rank + a] = w


@helper
def _into_row(out: Rows, row: int, up: Any, down: Any, levels: NDArray[np.int64], level: int) -> None:
    """Where the core from above meets the sum from below."""
    rank, size = _of(levels, level, RANK), _of(levels, level + 1, SIZE)
    above, below = shifted(down, _of(levels, level, PLACE)), shifted(up, _of(levels, level + 1, PLACE))
    for a in range(0, rank - 3, 4):
        w = x = y = z = filled(up, 0.0)
        for m in range(size):
            c, some = below[m], shifted(above, m * rank + a)
            w, x, y, z = w + some[0] * c, x + some[1] * c, y + some[2] * c, z + some[3] * c
        out[np.uint64(row), np.uint64(a)] += total(w)
        out[np.uint64(row), np.uint64(a + 1)] += total(x)
        out[np.uint64(row), np.uint64(a + 2)] += total(y)
        out[np.uint64(row), np.uint64(a + 3)] += total(z)
    for a in range(rank & ~3, rank):
        w = filled(up, 0.0)
        for m in range(size):
            w += above[m * rank + a] * below[m]
        out[np.uint64(row), np.uint64(a)] += total(w)
