from itertools import accumulate

import naive
import numpy as np
import pytest
from helpers import random_tensor

from shmbridge.kernels.cpu import cells, dense, sampling, sparse
from shmbridge.kernels.cpu.matrices import block_width, padded, zero_rows
from shmbridge.tensor.part import read_only


def stacked(shape, rank):
    offsets = [0, *accumulate(shape)]
    stack = zero_rows(offsets[-1], padded(rank))
    stack[:, :rank] = np.random.default_rng(1).normal(size=(offsets[-1], rank))
    return stack, np.split(stack, offsets[1:-1]), tuple(offsets[:-1])


def test_padding_is_stable_and_small():
    for rank in range(1, 2000):
        columns = padded(rank)
        assert rank <= columns <= rank * 1.25 + 7 and columns % block_width(columns) == 0 and padded(columns) == columns


@pytest.mark.parametrize(
    ("shape", "rank", "index_type", "value_type", "layout", "lookahead", "filtered", "runs"),
    [
        ((30, 20, 25), 16, np.int32, np.float64, "C", 0, False, False),
        ((30, 20, 25), 16, np.int32, np.float64, "C", 64, False, True),
        ((30, 20, 25), 10, np.uint64, np.float32, "F", 64, True, True),
        ((90, 70), 70, np.uint32, np.float64, "F", 16, True, False),
        ((50,), 1, np.int64, np.float64, "C", 0, False, False),
        ((3,) * 8, 3, np.int32, np.float64, "C", 0, False, True),
    ],
)
def test_mttkrp_and_predict(shape, rank, index_type, value_type, layout, lookahead, filtered, runs):
    x, (stack, factors, offsets) = random_tensor(shape, 6000), stacked(shape, rank)
    coords, values = read_only(np.array(x.coords + 1, index_type, order=layout)), read_only(x.values.astype(value_type))
    constants = {"COLUMNS": stack.shape[1], "LOOKAHEAD": lookahead}
    for mode, length in enumerate(shape):
        modes = (mode, *(other for other in range(len(shape)) if other != mode))
        shifts = (-1, *(offsets[other] - 1 for other in modes[1:]))
        out, targets = np.ones_like(factors[mode]), (1 + length // 3, length)
        arguments = out, stack, coords, values, 0.5, modes, shifts, (3, x.nnz - 2), targets
        sparse.mttkrp(*arguments, **constants, FILTERED=filtered, RUNS=runs)
        expected = 0.5 * naive.mttkrp(x.coords[:, 3:-2], values[3:-2], factors, mode)
        if filtered:
            expected[: targets[0] - 1] = expected[targets[1] - 1 :] = 0
        np.testing.assert_allclose(out, 1 + expected, atol=1e-10)
    model = np.full(x.nnz - 3, np.nan)
    sparse.predict(model, stack, coords, tuple(offset - 1 for offset in offsets), 3, **constants)
    np.testing.assert_allclose(model, naive.predict(factors, x.coords[:, 3:]), atol=1e-12)


@pytest.mark.parametrize("columns", [4, 16, 80])
def test_solve_rows(columns):
    random = np.random.default_rng(0)
    factor, sums = random.normal(size=(2, 150, columns))
    inverse, gram, listed = random.normal(size=(columns, columns)), np.zeros((columns, columns)), np.arange(1, 150, 2)
    expected, right = factor.copy(), sums.copy()
    expected[listed] = solved = right[listed] @ inverse
    inner = dense.solve_rows(factor, sums, inverse, gram, listed, COLUMNS=columns)
    np.testing.assert_allclose(factor, expected, atol=1e-11)
    np.testing.assert_allclose(gram, solved.T @ solved, atol=1e-9)
    assert inner == pytest.approx((solved * right[listed]).sum())
    assert not sums[listed].any() and np.array_equal(sums[::2], right[::2])


@pytest.mark.parametrize("columns", [4, 80])
def test_adam_step(columns):
    random = np.random.default_rng(0)
    start, gradients = random.random((9, columns)), random.normal(size=(30, 9, columns))
    stack, (mean, square), bounds = start.copy(), np.zeros((2, 9, columns)), np.outer([0.1, 0.9], np.ones(columns))
    for step, gradient in enumerate(gradients.copy(), start=1):
        dense.adam_step(stack, gradient, mean, square, bounds, 0.05, step, np.arange(1, 9), COLUMNS=columns)
        assert not gradient[1:].any()
    np.testing.assert_allclose(stack[1:], naive.adam(start, gradients, 0.05, 0.1, 0.9)[1:], atol=1e-12)
    assert np.array_equal(stack[0], start[0])


@pytest.mark.parametrize("clear", [False, True])
def test_take_and_add_rows(clear):
    original, listed = np.random.default_rng(0).random((6, 80)), np.array([4, 0, 3])
    source, packed, target = original.copy(), np.empty((3, 80)), np.ones((6, 80))
    dense.take_rows(packed, source, listed, clear, COLUMNS=80)
    dense.add_rows(target, packed, listed, clear, COLUMNS=80)
    assert np.array_equal(packed, original[listed]) and np.array_equal(source[listed], packed * (not clear))
    assert np.array_equal(target[listed], packed + (not clear)) and (target[[1, 2, 5]] == 1).all()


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
        assert cells.fill_table(np.zeros(9, np.uint32), coords, starts, stops) == (repeats[0] if repeats else -1)
        assert cells.count_inside(coords, starts, stops) == sum(row[0] < 5 for row in rows)


def test_draws_are_uniform_over_entries_and_over_zeros():
    from scipy.stats import chisquare

    x, shifts = random_tensor((4, 3, 5), 25), (0, 4, 7)
    drawn, (data, weights) = np.zeros((50, 3, 400), np.int64), np.zeros((2, 50, 400))
    table = np.zeros(64, np.uint32)
    cells.fill_table(table, x.coords, (0, 0, 0), x.shape)
    sampling.draw_entries(drawn, data, (0, 200), 7, 0, shifts, x.coords, x.values, (0, x.nnz))
    sampling.draw_cells(drawn, weights, (200, 400), 8, 0, shifts, (0, 0, 0), x.shape, 2.0, x.coords, table, 64)
    flat = np.ravel_multi_index(tuple(drawn.transpose(1, 0, 2) - np.reshape(shifts, (3, 1, 1))), x.shape)
    array = naive.dense(x).ravel()
    assert np.array_equal(array[flat], data) and (weights[:, 200:] == 2).all()
    assert chisquare(np.bincount(flat[:, :200].ravel(), minlength=60)[array != 0]).pvalue > 1e-3
    assert chisquare(np.bincount(flat[:, 200:].ravel(), minlength=60)[array == 0]).pvalue > 1e-3


@pytest.mark.parametrize("rank", [3, 70])
def test_draws_by_mass_and_their_weights(rank):
    from scipy.stats import chisquare

    x, (stack, factors, shifts) = random_tensor((4, 3, 5), 25), stacked((4, 3, 5), rank)
    running, table = np.cumsum(np.vstack([0 * stack[0], np.abs(stack)]), axis=0), np.zeros(64, np.uint32)
    cells.fill_table(table, x.coords, (0, 0, 0), x.shape)
    starts, inner = (1, 0, 2), [np.abs(factors[0][1:]), np.abs(factors[1]), np.abs(factors[2][2:])]
    components = np.cumsum(np.prod([factor.sum(axis=0) for factor in inner], axis=0))
    drawn, weights = np.zeros((50, 3, 400), np.int64), np.zeros((50, 400))
    sampling.draw_by_mass(drawn, weights, (0, 400), 7, 0, shifts, starts, x.shape, running, components, x.coords, table)
    sampling.balance(drawn, weights, (0, 400), running, 0.5, 2.0, COLUMNS=stack.shape[1])
    mass, found = (
        np.einsum("ir,jr,kr->ijk", *inner),
        tuple(drawn.transpose(1, 0, 2) - np.add(shifts, starts)[:, None, None]),
    )
    counts = np.bincount(np.ravel_multi_index(found, mass.shape).ravel(), minlength=mass.size)
    assert chisquare(counts, mass.ravel() / mass.sum() * counts.sum()).pvalue > 1e-3
    np.testing.assert_allclose(weights, (naive.dense(x)[1:, :, 2:][found] == 0) / (0.5 + 2 * mass[found]))


def test_cells_of_a_huge_box_are_drawn_from_all_of_it():
    shape, drawn = (3_000_000_000, 868_131, 2**62), np.zeros((1, 3, 4000), np.int64)
    no_table = read_only(np.empty((0, 0), np.int32)), np.empty(0, np.uint32)
    sampling.draw_cells(drawn, np.zeros((1, 4000)), (0, 4000), 1, 0, (0, 0, 0), (0, 0, 0), shape, 1.0, *no_table, 1)
    shares = drawn[0] / np.c_[list(shape)]
    assert shares.min() >= 0 and shares.max() < 1 and np.allclose(shares.mean(axis=1), 0.5, atol=0.02)
