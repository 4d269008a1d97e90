import naive
import numpy as np
import pytest
from helpers import random_tensor, stacked
from scipy.stats import chisquare

from shmbridge.kernels.cpu import cells, sampling
from shmbridge.kernels.cpu.matrices import in_blocks
from shmbridge.tensor.part import read_only

ORIGIN = (0, 0, 0)


def table_of(x, shifts):
    table = cells.new_table(x.nnz)
    assert cells.fill_table(table, x.coords, shifts, ORIGIN, x.shape) == -1
    return table


def test_scan_and_the_cell_table_agree_with_sets():
    random, starts, stops = np.random.default_rng(0), (0, 0, 0), (5, 4, 4)
    for _ in range(300):
        rows = random.integers(0, [6, 4, 4], (random.integers(2, 8), 3)).tolist()
        rows = sorted(rows) if random.random() < 0.8 else rows
        coords, used = read_only(np.array(rows, np.int32).T.copy()), np.zeros(13, bool)
        faults = [
            (cells.OUTSIDE if row[0] == 5 else cells.DUPLICATE if row == rows[n - 1] else cells.OUT_OF_ORDER, n)
            for n, row in enumerate(rows)
            if row[0] == 5 or (n and row <= rows[n - 1])
        ]
        found = cells.scan(used, coords, (0, 5, 9), starts, stops, (0, 1, 2), True, (0, len(rows)))
        assert found == (faults[0] if faults else (0, 0))
        assert faults or set(np.flatnonzero(used)) == set((coords + np.c_[[0, 5, 9]]).ravel())
        repeats = [n for n, row in enumerate(rows) if row[0] < 5 and row in rows[:n]]
        assert cells.fill_table(cells.new_table(8), coords, (0, 5, 9), starts, stops) == (repeats[0] if repeats else -1)
        assert cells.count_inside(coords, starts, stops) == sum(row[0] < 5 for row in rows)


def test_the_table_tells_stored_cells_from_zeros_when_buckets_overflow():
    x = random_tensor((60, 50, 40), 50_000)
    table, weights = table_of(x, ORIGIN), np.zeros((1, 120_000))
    every_cell = np.indices(x.shape).reshape(1, 3, -1)
    sampling.keep_zeros(every_cell, weights, (0, 120_000), 0, 0, ORIGIN, x.shape, ORIGIN, table, 1.0, 1)
    assert table[:, -1].any() and np.array_equal(weights[0], naive.dense(x).ravel() == 0)


def test_draws_are_uniform_over_entries_and_over_zeros():
    x, starts, stops = random_tensor((4, 3, 5), 25), (0, 4, 7), (4, 7, 12)
    drawn, (data, weights) = np.zeros((50, 3, 400), np.int64), np.zeros((2, 50, 400))
    sampling.draw_entries(drawn, data, (0, 200), 7, 0, starts, x.coords, x.values, (0, x.nnz))
    sampling.draw_cells(drawn, (200, 400), 8, 0, starts, stops)
    sampling.keep_zeros(drawn, weights, (200, 400), 9, 0, starts, stops, ORIGIN, table_of(x, starts), 2.0, 64)
    flat = np.ravel_multi_index(tuple(drawn.transpose(1, 0, 2) - np.reshape(starts, (3, 1, 1))), x.shape)
    array = naive.dense(x).ravel()
    assert np.array_equal(array[flat], data) and (weights[:, 200:] == 2).all()
    assert chisquare(np.bincount(flat[:, :200].ravel(), minlength=60)[array != 0]).pvalue > 1e-3
    assert chisquare(np.bincount(flat[:, 200:].ravel(), minlength=60)[array == 0]).pvalue > 1e-3


@pytest.mark.parametrize("rank", [3, 70])
def test_draws_by_mass_and_their_weights(rank):
    stack, factors, _ = stacked((4, 3, 5), rank)
    running, starts, stops = np.zeros((13, stack.shape[1])), (1, 4, 9), (4, 7, 12)
    sampling.sum_magnitudes(running[1:], stack, **in_blocks(stack))
    inner = [np.abs(factors[0][1:]), np.abs(factors[1]), np.abs(factors[2][2:])]
    components = np.cumsum(np.prod([factor.sum(axis=0) for factor in inner], axis=0))
    drawn, are_zeros = np.zeros((50, 3, 400), np.int64), np.random.default_rng(0).random((50, 400)) < 0.8
    weights = 3.0 * are_zeros
    sampling.draw_by_mass(drawn, (0, 400), 7, 0, starts, stops, running, components, COLUMNS=stack.shape[1])
    sampling.balance(drawn, weights, (0, 400), running, ORIGIN, 0.5, 2.0, **in_blocks(stack), LOOKAHEAD=0)
    mass, found = np.einsum("ir,jr,kr->ijk", *inner), tuple(drawn.transpose(1, 0, 2) - np.reshape(starts, (3, 1, 1)))
    counts = np.bincount(np.ravel_multi_index(found, mass.shape).ravel(), minlength=mass.size)
    assert chisquare(counts, mass.ravel() / mass.sum() * counts.sum()).pvalue > 1e-3
    np.testing.assert_allclose(weights, are_zeros / (0.5 + 2 * mass[found]))


def test_cells_of_a_huge_box_are_drawn_from_all_of_it():
    shape, drawn = (3_000_000_000, 868_131, 2**62), np.zeros((1, 3, 4000), np.int64)
    sampling.draw_cells(drawn, (0, 4000), 1, 0, ORIGIN, shape)
    shares = drawn[0] / np.c_[list(shape)]
    assert shares.min() >= 0 and shares.max() < 1 and np.allclose(shares.mean(axis=1), 0.5, atol=0.02)
