"""The sums over a dense block of one slice, against the same sums over a list of its cells."""

import numpy as np
import pytest

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.core.cells.block import Block
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.tensor import Box, DensePart

SHAPE = 1, 5, 4, 7
BOX = Box([(1, 4), (0, 4), (2, 7)])
SCALE = 0.5


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_sum_is_that_of_the_listed_cells(order, dtype):
    random = np.random.default_rng(0)
    values = np.asarray(random.random(BOX.lengths), dtype, order=order)
    stack = Stack([random.random((length, 3)) for length in SHAPE])
    cells = CellList(np.argwhere(values[None]) + np.array([0, *BOX.starts]), SCALE * values.astype(float).ravel())
    with Threads(1) as threads:
        block = Block(DensePart(values, BOX), SCALE, threads)
        assert block.squared_error(stack) == pytest.approx(cells.squared_error(stack))
        for modes in 1, len(SHAPE):
            found, expected = np.zeros((2, stack.offsets[modes], stack.rank))
            assert block.allocation(found, stack, modes) == pytest.approx(cells.allocation(expected, stack, modes))
            np.testing.assert_allclose(found, expected)
        for mode in [*range(len(SHAPE))] * 2:  # the factors change between the products, as they do in a sweep
            found, expected = np.zeros((2, *stack.matrix.shape))
            block.add_mttkrp(found, stack, mode)
            cells.add_mttkrp(expected, stack, mode)
            np.testing.assert_allclose(found, expected)
            stack[mode] = random.random(stack[mode].shape)
    assert block.values_at(np.array([[0, 2, 3, 4], [0, 0, 3, 4]])).tolist() == [values[1, 3, 2], 0]
