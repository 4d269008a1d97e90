import naive
import numpy as np
import pytest
from helpers import stacked

from shmbridge.kernels.cpu import adam, least_squares, multiplicative, row_moves, tiles
from shmbridge.kernels.cpu.matrices import in_blocks, padded
from shmbridge.kernels.runtime.compiler import Inlined


@pytest.mark.parametrize("rank", [3, 70])
def test_solve_rows(rank):
    random, columns = np.random.default_rng(0), padded(rank)
    factor, *copies = random.normal(size=(3, 150, columns)) * (np.arange(columns) < rank)
    inverse = np.pad(random.normal(size=(rank, rank)), (0, columns - rank))
    panels, gram, listed = least_squares.new_panels(columns), np.ones((columns, columns)), np.arange(1, 150, 2)
    panels[:] = np.split(inverse, len(panels), axis=1)
    expected, sums, right = factor.copy(), np.array(copies), sum(copies)
    expected[listed] = solved = right[listed] @ inverse
    work, constants = np.zeros((2, tiles.CHUNK, columns)), {"COLUMNS": columns, "WIDTH": panels.shape[2]}
    inner = least_squares.solve_rows(factor, sums, panels, gram, work, listed, rank, **constants)
    np.testing.assert_allclose(factor, expected, atol=1e-11)
    np.testing.assert_allclose(np.triu(gram), np.triu(solved.T @ solved), atol=1e-9)
    assert inner == pytest.approx((solved * right[listed]).sum())
    assert not sums[:, listed].any() and np.array_equal(sums[:, ::2], np.array(copies)[:, ::2])


@pytest.mark.parametrize(("rank", "dtype"), [(3, "f4"), (70, "f8")])
def test_add_pulls(rank, dtype):
    random, columns, listed, pulling = np.random.default_rng(0), padded(rank), np.arange(1, 50, 2), np.array([0, 2])
    sums, factor = random.normal(size=(2, 50, columns)).astype(dtype)
    pull, kept, pulls = np.zeros((columns, columns)), np.zeros_like(factor), np.zeros_like(factor)
    pull[pulling] = random.normal(size=(2, columns))
    pulls[listed], before = factor[listed] @ pull, sums.copy()
    for out in kept, kept[:0]:
        least_squares.add_pulls(
            sums, factor, pull, pulling, out, listed, COLUMNS=columns, WIDTH=tiles.tile_width(columns)
        )
    np.testing.assert_allclose(sums - before, 2 * pulls, atol=1e-5)
    np.testing.assert_allclose(kept[: listed.size], pulls[listed], atol=1e-5)


@pytest.mark.parametrize("momentum", [0.0, 0.7])
def test_update_rows(momentum):
    random = np.random.default_rng(0)
    factor, last, ratios = random.random((3, 20, 4)) * [1, 1, 1, 0] * [[[1]], [[1]], [[2]]]
    factor[:2, 0], ratios[:2, 0] = 0, [1.5, 0.5]  # one that wants to grow, and one that does not
    scales = np.array([[2, 3, 4, 0], [5, 6, 7, 0], [1, 1, 1, 0], [0, 0.1, 0.2, 0], [1e-6] * 4], float)
    before = factor[:, :3] / scales[0, :3]
    after, mass = before * ratios[:, :3], (before * ratios[:, :3]).sum(axis=1, keepdims=True)
    turn = momentum * (after - last[:, :3]) / (after + last[:, :3])
    further = after * (1 + turn) / (1 - turn)
    further *= mass / further.sum(axis=1, keepdims=True)
    further += mass * scales[3, :3]
    further[:2, 0] = mass[:2, 0] * [1e-6, multiplicative.FLOOR]

    sums, added = np.array([ratios / np.maximum(scales[0], 1) / 2] * 2), np.zeros((1, 4))
    arguments = factor, sums, last, scales, added, np.arange(20), momentum
    violation = multiplicative.update_rows(*arguments, COLUMNS=4, EXTRAPOLATES=bool(momentum))
    np.testing.assert_allclose(factor, np.pad(further, [(0, 0), (0, 1)]) * scales[1])
    assert np.allclose(last[:, :3], after) == bool(momentum)
    np.testing.assert_allclose(added[0], factor.sum(axis=0))
    assert not sums.any() and violation == pytest.approx(
        (mass * abs(np.minimum(before / mass, 1 - ratios[:, :3]))).sum()
    )


@pytest.mark.parametrize(("columns", "steps"), [(80, 600), (4, adam.HORIZON + 500)])
def test_rows_that_catch_up_are_where_adam_takes_them_step_by_step(columns, steps):
    random, rate = np.random.default_rng(0), 0.002
    touched = random.random((steps, 6)) < [0, 2 / steps, 0.01, 0.05, 0.1, 0.3]
    touched[0, 1] = touched[-3, 1] = True
    start, gradients = random.random((6, columns)), random.normal(size=(steps, 6, columns)) * touched[:, :, None]
    stack, sums, bounds = start.copy(), np.zeros((2, 6, columns)), np.outer([0, 1], np.ones(columns))
    state = (
        np.zeros((12, columns)),
        np.ones(6, np.int64),
        bounds,
        adam.schedule(),
        adam.FLOOR_CEILING_EPSILON["float64"],
    )
    for step in np.flatnonzero(touched.any(axis=1)).tolist():
        listed = np.repeat(np.flatnonzero(touched[step]), 2)  # a row that two procs ask for comes twice
        adam.settle_rows(stack, sums, *state, rate, step + 1, listed, listed, **in_blocks(stack), RELATIVE=False)
        sums += gradients[step] / 2
    adam.settle_rows(stack, sums, *state, rate, steps + 1, *[np.arange(6)] * 2, **in_blocks(stack), RELATIVE=False)
    np.testing.assert_allclose(stack, naive.adam(start, gradients, rate, 0, 1), atol=1e-11)
    assert not sums.any() and np.array_equal(stack[0], start[0]) and np.isin(stack, [0, 1]).any()


def test_relative_steps_are_those_of_adam_on_the_logarithms():
    random, rate, steps = np.random.default_rng(0), 0.002, 300
    start = 10.0 ** random.uniform(-8, 3, (6, 4))
    touched = random.random((steps, 6, 1)) < 0.3
    by_logarithm = random.normal(size=(steps, 6, 4)) * touched
    stack, sums, every_row = start.copy(), np.zeros((1, 6, 4)), np.arange(6)
    bounds, limits = np.outer([0, np.inf], np.ones(4)), adam.FLOOR_CEILING_EPSILON["float64"]
    state = np.zeros((12, 4)), np.ones(6, np.int64), bounds, adam.schedule(), limits
    for step in range(steps):
        listed = np.flatnonzero(touched[step])
        adam.settle_rows(stack, sums, *state, rate, step + 1, listed, listed, **in_blocks(stack), RELATIVE=True)
        sums += by_logarithm[step] / stack
    adam.settle_rows(stack, sums, *state, rate, steps + 1, every_row, every_row, **in_blocks(stack), RELATIVE=True)
    expected = naive.adam(np.log(start), by_logarithm, rate, -np.inf, np.inf)
    np.testing.assert_allclose(np.log(stack), expected, atol=1e-5)


@pytest.mark.parametrize(("rank", "filtered"), [(3, False), (70, True)])
def test_add_gradient(rank, filtered):
    random, shape = np.random.default_rng(0), (9, 8, 7)
    (stack, factors, offsets), coords = stacked(shape, rank), random.integers(shape, size=(100, 3)).T
    (data, weights), owned = random.random((2, 100)), np.array([[0, 4], [11, 17], [17, 18]])
    out, cells = np.zeros_like(stack), np.ascontiguousarray(coords + np.c_[list(offsets)])
    variant = {"LOOKAHEAD": 8, "ORDER": 3, "FILTERED": filtered, "DERIVATIVE": Inlined(lambda x, m: m * m - x, "test")}
    adam.add_gradient(out, stack, cells, cells, data, weights, 20, (5, 100), owned, **in_blocks(stack), **variant)
    slopes = weights * (naive.predict(factors, coords) ** 2 * (np.arange(100) >= 20) - data)
    expected = np.vstack([naive.mttkrp(coords[:, 5:], slopes[5:], factors, mode) for mode in range(3)])
    if filtered:
        expected[4:11] = expected[18:] = 0
    np.testing.assert_allclose(out, expected, atol=1e-9)


def test_list_distinct():
    cells, out, seen = np.random.default_rng(0).integers(50, size=(3, 20)), np.zeros(61, int), np.zeros(50, np.uint8)
    assert out[: adam.list_distinct(out, cells, seen)].tolist() == list(dict.fromkeys(cells.flat)) and not seen.any()


@pytest.mark.parametrize("are_sums", [False, True])
def test_take_and_put_rows(are_sums):
    original, listed = np.random.default_rng(0).random((2, 6, 80)), np.array([4, 0, 3])
    source, packed, target = original.copy(), np.empty((3, 80)), np.ones((6, 80))
    row_moves.take_rows(packed, source, listed, are_sums, **in_blocks(source))
    row_moves.put_rows(target, packed, listed, are_sums, **in_blocks(source))
    assert np.array_equal(packed, original[0, listed] + are_sums * original[1, listed])
    assert np.array_equal(source[:, listed], original[:, listed] * (not are_sums))
    assert np.array_equal(target[listed], packed + are_sums) and (target[[1, 2, 5]] == 1).all()
