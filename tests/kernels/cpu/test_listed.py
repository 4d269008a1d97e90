"""The kernels over a list of cells agree with plain numpy."""

import numpy as np
import pytest

from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack


@pytest.mark.parametrize(("shape", "rank"), [((3, 4), 1), ((4, 5, 3), 6), ((2, 3, 4, 2), 9)])
def test_each_kernel_equals_its_naive_twin(shape, rank):
    random = np.random.default_rng(0)
    stack = Stack([random.random((length, rank)) for length in shape])
    cells = CellList(random.integers(shape, size=(40, len(shape))), random.random(40))
    rows = np.array([factor[indices] for factor, indices in zip(stack.factors, cells.coords.T, strict=True)])
    model = rows.prod(axis=0).sum(axis=1)
    # For each mode, this matrix of indices x cells has a 1 where the cell has that index.
    belongs = [np.eye(length)[indices].T for length, indices in zip(shape, cells.coords.T, strict=True)]
    np.testing.assert_allclose(cells.model(stack), model)

    shares = np.zeros_like(stack.matrix)
    assert cells.allocation(shares, stack, len(shape)) == pytest.approx(cells.values @ np.log(model))
    np.testing.assert_allclose(shares, np.vstack(belongs) * (cells.values / model) @ rows.prod(axis=0))

    for mode in range(len(shape)):
        sums = np.zeros_like(stack.matrix)
        cells.add_mttkrp(sums, stack, mode)
        others = np.delete(rows, mode, axis=0).prod(axis=0)
        np.testing.assert_allclose(stack.split(sums)[mode], belongs[mode] * cells.values @ others)

    systems = np.zeros((shape[0], rank, rank))
    cells.add_outer_products(systems, stack, cells.values, 0)
    others = rows[1:].prod(axis=0)
    np.testing.assert_allclose(systems, np.einsum("ic,c,cr,cs->irs", belongs[0], cells.values, others, others))
