"""The sums over a list of cells and over a tile, against the same sums over whole arrays."""

import numpy as np
import pytest

from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack, StackView
from shmbridge.solvers.core.cells.tile import Tile
from shmbridge.tensor import Box

SHAPE = 5, 4, 6
BOX = Box([(1, 4), (0, 4), (2, 6)])
RANK = 3


def factors_of_rank(rank):
    random = np.random.default_rng(rank)
    return [random.random((length, rank)) for length in SHAPE]


def padded_view(factors):
    """Return a stack that lacks each mode's rows before the box, and has a column of NaN that must not be read."""
    kept = Stack([factor[start:] for factor, start in zip(factors, BOX.starts, strict=True)])
    matrix = np.hstack([kept.matrix, np.full((len(kept.matrix), 1), np.nan)])
    return StackView(matrix, tuple(np.subtract(kept.shifts, BOX.starts).tolist()), kept.rank)


def batch_of(kind, values, weights=None):
    if kind == "tile":
        return Tile(BOX, values, weights)
    coords = np.argwhere(np.ones(BOX.lengths)) + BOX.starts
    return CellList(coords.astype(np.uint16), values.ravel(), None if weights is None else weights.ravel())


@pytest.mark.parametrize("kind", ["list", "tile"])
@pytest.mark.parametrize("stack_of", [Stack, padded_view])
def test_each_sum_is_that_of_the_whole_arrays(kind, stack_of):
    factors = factors_of_rank(RANK)
    stack = stack_of(factors)
    rows = [factor[span] for factor, span in zip(factors, BOX.slices(), strict=True)]
    array = np.random.default_rng(0).normal(size=BOX.lengths)
    batch = batch_of(kind, array)
    terms = batch.values
    assert batch.model(stack).ravel() == pytest.approx(np.einsum("ir,jr,kr->ijk", *rows).ravel())
    assert batch.by_component(stack, terms) == pytest.approx(np.einsum("ijk,ir,jr,kr->r", array, *rows))
    assert batch.core(stack, terms) == pytest.approx(np.einsum("ijk,ia,jb,kc->abc", array, *rows).ravel())
    for mode, (start, stop) in enumerate(BOX):
        span = slice(start + stack.shifts[mode], stop + stack.shifts[mode])
        by_slice = np.moveaxis(array, mode, 0)
        products = np.einsum("jr,kr->jkr", *rows[:mode], *rows[mode + 1 :])

        sums = np.zeros(len(stack.matrix))
        batch.add_by_slice(sums, stack, terms, [mode])
        assert sums[span] == pytest.approx(by_slice.sum(axis=(1, 2)))
        assert np.count_nonzero(sums) == stop - start

        sums = np.zeros((len(stack.matrix), RANK))
        batch.add_products(sums, stack, terms, mode)
        assert sums[span] == pytest.approx(np.einsum("ijk,jkr->ir", by_slice, products))

        systems = np.zeros((stop - start, RANK, RANK))
        batch.add_outer_products(systems, stack, terms, mode, start)
        assert systems == pytest.approx(np.einsum("ijk,jkr,jks->irs", by_slice, products, products))


@pytest.mark.parametrize("kind", ["list", "tile"])
def test_a_hidden_cell_adds_nothing_whatever_its_term(kind):
    values = np.ones(BOX.lengths)
    weights = np.full(BOX.lengths, 2.0)
    values[0] = np.nan
    weights[0] = 0
    batch = batch_of(kind, values, weights)
    assert batch.weighted(batch.values).sum() == weights.sum()


def test_a_list_follows_a_model_that_grows():
    cells = batch_of("list", np.ones(BOX.lengths))
    cells.model(Stack(factors_of_rank(2)))
    grown = [np.vstack([factor, factor]) for factor in factors_of_rank(5)]
    expected = np.einsum("ir,jr,kr->ijk", *grown)[BOX.slices()]
    assert cells.model(Stack(grown)) == pytest.approx(expected.ravel())
