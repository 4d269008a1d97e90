"""The check of indices and the table of cells agree with Python's lists, and draws have the right frequencies."""

import naive
import numpy as np
import pytest
from helpers import random_tensor, stacked
from scipy.stats import chisquare

from shmbridge.kernels.cpu.basics.matrices import in_blocks
from shmbridge.kernels.cpu.nonzeros import cells
from shmbridge.kernels.cpu.stochastic import sampling
from shmbridge.tensor.part import read_only

ORIGIN = (0, 0, 0)


def table_of(x, shifts):
    table = cells.new_table(x.nnz)
    assert cells.fill_table(table, x.coords, shifts, ORIGIN, x.shape) == -1
    return table


def indices_of(drawn, starts):
    """Turn drawn rows of the stack (steps x modes x samples) into each mode's indices from the box's `starts`."""
    return tuple(drawn[:, mode] - start for mode, start in enumerate(starts))


def first_fault(entries, length):
    """Return what `scan` should, if only the first mode, of this `length`, can have an index outside the box."""
    for n, entry in enumerate(entries):
        if entry[0] >= length:
            return cells.OUTSIDE, n
        if n and entry == entries[n - 1]:
            return cells.DUPLICATE, n
        if n and entry < entries[n - 1]:
            return cells.OUT_OF_ORDER, n
    return 0, 0


def test_scan_and_the_cell_table_agree_with_sets():
    random = np.random.default_rng(0)
    shape = 5, 4, 4
    shifts = 0, 5, 9
    for _ in range(300):
        entries = random.integers(0, [6, 4, 4], (random.integers(2, 8), 3)).tolist()
        if random.random() < 0.8:
            entries.sort()
        coords = read_only(np.array(entries, np.int32).T.copy())
        used = np.zeros(sum(shape), bool)
        found = cells.scan(used, coords, shifts, ORIGIN, shape, (0, 1, 2), True, (0, len(entries)))
        assert found == first_fault(entries, shape[0])
        if found == (0, 0):
            assert set(np.flatnonzero(used)) == set(np.add(entries, shifts).ravel())

        inside = [n for n, entry in enumerate(entries) if entry[0] < shape[0]]
        repeats = [n for n in inside if entries[n] in entries[:n]]
        assert cells.fill_table(cells.new_table(8), coords, shifts, ORIGIN, shape) == min(repeats, default=-1)
        assert cells.count_inside(coords, ORIGIN, shape) == len(inside)


def test_the_table_tells_stored_cells_from_zeros_when_buckets_overflow():
    x = random_tensor((60, 50, 40), 50_000)
    table = table_of(x, ORIGIN)
    assert table[:, -1].any()  # some bucket is full
    every_cell = np.indices(x.shape).reshape(1, 3, -1)
    weights = np.zeros((1, 120_000))
    sampling.keep_zeros(every_cell, weights, (0, 120_000), 0, 0, ORIGIN, x.shape, ORIGIN, table, 1.0, 1)
    assert np.array_equal(weights[0], naive.dense(x).ravel() == 0)


def test_draws_are_uniform_over_entries_and_over_zeros():
    x = random_tensor((4, 3, 5), 25)
    starts = 0, 4, 7
    stops = 4, 7, 12
    drawn = np.zeros((50, 3, 400), np.int64)
    data, weights = np.zeros((2, 50, 400))
    sampling.draw_entries(drawn, data, (0, 200), 7, 0, starts, x.coords, x.values, (0, x.nnz))
    sampling.draw_cells(drawn, (200, 400), 8, 0, starts, stops)
    sampling.keep_zeros(drawn, weights, (200, 400), 9, 0, starts, stops, ORIGIN, table_of(x, starts), 2.0, 64)

    flat = np.ravel_multi_index(indices_of(drawn, starts), x.shape)
    array = naive.dense(x).ravel()
    assert np.array_equal(array[flat], data)
    assert (weights[:, 200:] == 2).all()
    entry_counts = np.bincount(flat[:, :200].ravel(), minlength=array.size)[array != 0]
    zero_counts = np.bincount(flat[:, 200:].ravel(), minlength=array.size)[array == 0]
    assert chisquare(entry_counts).pvalue > 1e-3
    assert chisquare(zero_counts).pvalue > 1e-3


@pytest.mark.parametrize("rank", [3, 70])
def test_draws_by_mass_and_their_weights(rank):
    stack, factors, _ = stacked((4, 3, 5), rank)
    starts = 1, 4, 9
    stops = 4, 7, 12
    in_box = [np.abs(factors[0][1:]), np.abs(factors[1]), np.abs(factors[2][2:])]
    mass = np.einsum("ir,jr,kr->ijk", *in_box)
    components = np.cumsum(np.prod([factor.sum(axis=0) for factor in in_box], axis=0))
    running = np.zeros((len(stack) + 1, stack.shape[1]))
    sampling.sum_magnitudes(running[1:], stack, **in_blocks(stack))

    drawn = np.zeros((50, 3, 400), np.int64)
    sampling.draw_by_mass(drawn, (0, 400), 7, 0, starts, stops, running, components, COLUMNS=stack.shape[1])
    found = indices_of(drawn, starts)
    counts = np.bincount(np.ravel_multi_index(found, mass.shape).ravel(), minlength=mass.size)
    assert chisquare(counts, mass.ravel() / mass.sum() * counts.sum()).pvalue > 1e-3

    are_zeros = np.random.default_rng(0).random((50, 400)) < 0.8
    weights = np.where(are_zeros, 3.0, 0.0)
    sampling.balance(drawn, weights, (0, 400), running, ORIGIN, 0.5, 2.0, **in_blocks(stack), LOOKAHEAD=0)
    np.testing.assert_allclose(weights, np.where(are_zeros, 1 / (0.5 + 2 * mass[found]), 0))


def test_cells_of_a_huge_box_are_drawn_from_all_of_it():
    shape = 3_000_000_000, 868_131, 2**62
    drawn = np.zeros((1, 3, 4000), np.int64)
    sampling.draw_cells(drawn, (0, 4000), 1, 0, ORIGIN, shape)
    shares = drawn[0] / np.reshape(shape, (3, 1))
    assert shares.min() >= 0
    assert shares.max() < 1
    assert np.allclose(shares.mean(axis=1), 0.5, atol=0.02)
