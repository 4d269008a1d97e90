"""The kernels that pass over factor rows agree with plain numpy."""

import naive
import numpy as np
import pytest
from helpers import stacked

from shmbridge.kernels.cpu.basics import row_moves, tiles
from shmbridge.kernels.cpu.basics.matrices import in_blocks, padded
from shmbridge.kernels.cpu.stochastic import adam
from shmbridge.kernels.cpu.updates import least_squares, multiplicative
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.kernels.thresholds import FLOOR, LIFT


@pytest.mark.parametrize("rank", [3, 70])
def test_solve_rows(rank):
    random = np.random.default_rng(0)
    columns = padded(rank)
    matrices = random.normal(size=(3, 150, columns))
    matrices[..., rank:] = 0
    factor = matrices[0]
    copies = matrices[1:]
    inverse = np.pad(random.normal(size=(rank, rank)), (0, columns - rank))
    panels = least_squares.new_panels(columns)
    panels[:] = np.split(inverse, len(panels), axis=1)
    listed = np.arange(1, 150, 2)

    right_sides = copies.sum(axis=0)[listed]
    solved = right_sides @ inverse
    expected = factor.copy()
    expected[listed] = solved

    sums = copies.copy()
    gram = np.ones((columns, columns))
    work = np.zeros((2, tiles.CHUNK, columns))
    constants = {"WIDTH": panels.shape[2]}
    inner = least_squares.solve_rows(factor, sums, panels, gram, work, listed, rank, **constants)
    np.testing.assert_allclose(factor, expected, atol=1e-11)
    np.testing.assert_allclose(np.triu(gram), np.triu(solved.T @ solved), atol=1e-9)
    assert inner == pytest.approx((solved * right_sides).sum())
    assert not sums[:, listed].any()
    assert np.array_equal(sums[:, ::2], copies[:, ::2])


@pytest.mark.parametrize(("rank", "dtype"), [(3, "f4"), (70, "f8")])
def test_add_proximal_terms(rank, dtype):
    random = np.random.default_rng(0)
    columns = padded(rank)
    listed = np.arange(1, 50, 2)
    sums, factor = random.normal(size=(2, 50, columns)).astype(dtype)
    nonzero_rows = np.array([0, 2])
    matrix = np.zeros((columns, columns))
    matrix[nonzero_rows] = random.normal(size=(2, columns))
    terms = np.zeros_like(factor)
    terms[listed] = factor[listed] @ matrix

    before = sums.copy()
    kept = np.zeros_like(factor)
    constants = {"WIDTH": tiles.tile_width(columns)}
    least_squares.add_proximal_terms(sums, factor, matrix, nonzero_rows, kept, listed, **constants)
    least_squares.add_proximal_terms(sums, factor, matrix, nonzero_rows, kept[:0], listed, **constants)
    np.testing.assert_allclose(sums - before, 2 * terms, atol=1e-5)
    np.testing.assert_allclose(kept[: listed.size], terms[listed], atol=1e-5)


@pytest.mark.parametrize("momentum", [0.0, 0.7])
def test_update_rows(momentum):
    random = np.random.default_rng(0)
    is_real = [1, 1, 1, 0]  # three components, and a column of padding
    factor, previous, ratios = random.random((3, 20, 4)) * is_real
    ratios *= 2
    factor[:2, 0] = 0
    ratios[:2, 0] = [1.5, 0.5]  # one of those zeros wants to grow, and one does not
    to_ratio = np.array([2, 3, 4, 0])
    to_entry = np.array([5, 6, 7, 0])
    smoothing = np.array([0, 0.1, 0.2, 0])
    scales = np.array([to_ratio, to_entry, is_real, smoothing, np.full(4, LIFT)])

    before = factor[:, :3] / to_ratio[:3]
    after = before * ratios[:, :3]
    row_mass = after.sum(axis=1, keepdims=True)
    change = momentum * (after - previous[:, :3]) / (after + previous[:, :3])
    masses = after * (1 + change) / (1 - change)
    masses *= row_mass / masses.sum(axis=1, keepdims=True)
    masses += row_mass * smoothing[:3]
    masses[:2, 0] = row_mass[:2, 0] * [LIFT, FLOOR]
    violations = row_mass * abs(np.minimum(before / row_mass, 1 - ratios[:, :3]))

    half = ratios / np.maximum(to_ratio, 1) / 2
    sums = np.array([half, half])
    column_sums = np.zeros((1, 4))
    arguments = factor, sums, previous, scales, column_sums, np.arange(20), momentum
    violation = multiplicative.update_rows(*arguments, COLUMNS=4, EXTRAPOLATES=bool(momentum))
    np.testing.assert_allclose(factor, np.pad(masses, [(0, 0), (0, 1)]) * to_entry)
    assert np.allclose(previous[:, :3], after) == bool(momentum)
    np.testing.assert_allclose(column_sums[0], factor.sum(axis=0))
    assert not sums.any()
    assert violation == pytest.approx(violations.sum())


def settler(stack, sums, lower, upper, rate, relative):
    """Return a function that makes some rows' steps before a given one, from Adam's state before step 1."""
    length, columns = stack.shape
    moments = np.zeros((2 * length, columns))
    owed_since = np.ones(length, np.int64)
    bounds = np.outer([lower, upper], np.ones(columns))
    state = moments, owed_since, bounds, adam.schedule(), adam.FLOOR_CEILING_EPSILON["float64"]

    def settle(listed, now):
        adam.settle_rows(stack, sums, *state, rate, now, listed, listed, **in_blocks(stack), RELATIVE=relative)

    return settle


@pytest.mark.parametrize(("columns", "steps"), [(80, 600), (4, adam.HORIZON + 500)])
def test_rows_that_catch_up_are_where_adam_takes_them_step_by_step(columns, steps):
    random = np.random.default_rng(0)
    rate = 0.002
    touched = random.random((steps, 6)) < [0, 2 / steps, 0.01, 0.05, 0.1, 0.3]  # each row at its own frequency
    touched[[0, -3], 1] = True
    start = random.random((6, columns))
    gradients = np.where(touched[:, :, None], random.normal(size=(steps, 6, columns)), 0)

    stack = start.copy()
    sums = np.zeros((2, 6, columns))
    settle = settler(stack, sums, 0, 1, rate, relative=False)
    for step in np.flatnonzero(touched.any(axis=1)).tolist():
        listed = np.repeat(np.flatnonzero(touched[step]), 2)  # a row that two procs ask for comes twice
        settle(listed, step + 1)
        sums += gradients[step] / 2
    settle(np.arange(6), steps + 1)
    np.testing.assert_allclose(stack, naive.adam(start, gradients, rate, 0, 1), atol=1e-11)
    assert not sums.any()
    assert np.array_equal(stack[0], start[0])
    assert np.isin(stack, [0, 1]).any()  # some entry has reached a bound


def test_relative_steps_are_those_of_adam_on_the_logarithms():
    random = np.random.default_rng(0)
    rate = 0.002
    steps = 300
    start = 10.0 ** random.uniform(-8, 3, (6, 4))
    touched = random.random((steps, 6, 1)) < 0.3
    gradients_in_logarithms = np.where(touched, random.normal(size=(steps, 6, 4)), 0)

    stack = start.copy()
    sums = np.zeros((1, 6, 4))
    settle = settler(stack, sums, 0, np.inf, rate, relative=True)
    for step in range(steps):
        settle(np.flatnonzero(touched[step]), step + 1)
        sums += gradients_in_logarithms[step] / stack
    settle(np.arange(6), steps + 1)
    expected = naive.adam(np.log(start), gradients_in_logarithms, rate, -np.inf, np.inf)
    np.testing.assert_allclose(np.log(stack), expected, atol=1e-5)


@pytest.mark.parametrize(("rank", "filtered"), [(3, False), (70, True)])
def test_add_gradient(rank, filtered):
    random = np.random.default_rng(0)
    shape = 9, 8, 7
    stack, factors, offsets = stacked(shape, rank)
    coords = random.integers(shape, size=(100, 3)).T
    cells = np.ascontiguousarray(coords + np.reshape(offsets, (3, 1)))
    data, weights = random.random((2, 100))
    owned = np.array([[0, 4], [11, 17], [17, 18]])
    first = 5
    corrected = 20

    out = np.zeros_like(stack)
    derivative = Inlined(lambda x, m: m * m - x, "test")
    constants = in_blocks(stack) | {"LOOKAHEAD": 8, "ORDER": 3, "FILTERED": filtered, "DERIVATIVE": derivative}
    adam.add_gradient(out, stack, cells, cells, data, weights, corrected, (first, 100), owned, **constants)

    at_zero = naive.predict(factors, coords) ** 2
    at_zero[:corrected] = 0
    slopes = weights * (at_zero - data)
    expected = np.vstack([naive.mttkrp(coords[:, first:], slopes[first:], factors, mode) for mode in range(3)])
    if filtered:
        expected[4:11] = 0
        expected[18:] = 0
    np.testing.assert_allclose(out, expected, atol=1e-9)


def test_list_distinct():
    cells = np.random.default_rng(0).integers(50, size=(3, 20))
    out = np.zeros(cells.size + 1, int)
    seen = np.zeros(50, np.uint8)
    count = adam.list_distinct(out, cells, seen)
    assert out[:count].tolist() == list(dict.fromkeys(cells.flat))
    assert not seen.any()


@pytest.mark.parametrize("are_sums", [False, True])
def test_take_and_put_rows(are_sums):
    original = np.random.default_rng(0).random((2, 6, 80))
    listed = np.array([4, 0, 3])
    copies = original.copy()
    buffer = np.empty((3, 80))
    target = np.ones((6, 80))
    row_moves.take_rows(buffer, copies, listed, are_sums, WIDTH=tiles.tile_width(copies.shape[-1]))
    row_moves.put_rows(target, buffer, listed, are_sums, WIDTH=tiles.tile_width(copies.shape[-1]))
    if are_sums:
        assert np.array_equal(buffer, original[0, listed] + original[1, listed])
        assert not copies[:, listed].any()
        assert np.array_equal(target[listed], buffer + 1)
    else:
        assert np.array_equal(buffer, original[0, listed])
        assert np.array_equal(copies, original)
        assert np.array_equal(target[listed], buffer)
    assert (target[[1, 2, 5]] == 1).all()
