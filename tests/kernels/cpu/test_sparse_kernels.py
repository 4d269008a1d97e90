"""The plain walk of the MTTKRP agrees with numpy in every layout. The tests of the planner cover its other walks."""

import naive
import numpy as np
import pytest
from helpers import random_tensor, stacked

from shmbridge.kernels.cpu.basics.elementary import sum_of_logs
from shmbridge.kernels.cpu.basics.matrices import in_blocks, padded
from shmbridge.kernels.cpu.nonzeros import ordering, sparse
from shmbridge.tensor.part import read_only

OTHER_WALKS = (
    "FIBERS",
    "INTO_FIBERS",
    "FROM_FIBERS",
    "BY_NUMBER",
    "INTO_NUMBERS",
    "FAR_PRODUCTS",
    "NEXT_OUTPUTS",
    "RATIOS",
    "LOGS",
)


def test_padding_is_stable_and_small():
    for rank in range(1, 2000):
        columns = padded(rank)
        assert rank <= columns <= rank * 1.34 + 7
        assert padded(columns) == columns
        for limit in 64, 384, 1024:
            assert columns % in_blocks(np.empty((0, columns)), limit)["WIDTH"] == 0


@pytest.mark.parametrize(
    ("shape", "rank", "index_type", "value_type", "layout", "filtered", "runs"),
    [
        ((30, 20, 25), 10, np.uint64, np.float32, "F", True, True),
        ((90, 70), 70, np.uint32, np.float64, "F", True, False),
        ((3,) * 8, 3, np.int64, np.float64, "C", False, True),
    ],
)
def test_mttkrp_and_predict(shape, rank, index_type, value_type, layout, filtered, runs):
    x = random_tensor(shape, 6000)
    stack, factors, offsets = stacked(shape, rank)
    coords = read_only(np.array(x.coords + 1, index_type, order=layout))  # with indices from 1
    values = read_only(x.values.astype(value_type))
    shifts = tuple(offset - 1 for offset in offsets)
    others = len(shape) - 1
    constants = in_blocks(stack) | {"LOOKAHEAD": 16}
    variant = constants | dict.fromkeys(OTHER_WALKS, False)
    variant |= {"FAR": others, "FAR_OUTPUT": True, "TAIL": others, "SCALED": True, "FILTERED": filtered, "RUNS": runs}
    variant["BLOCKS"] = constants["COLUMNS"] // constants["WIDTH"]
    no_fibers = np.empty(0, int), coords, np.empty(0, np.uint16), stack
    for mode, length in enumerate(shape):
        modes = (mode, *(other for other in range(len(shape)) if other != mode))
        out = np.ones_like(factors[mode])
        targets = 1 + length // 3, length
        walk = coords, values, *no_fibers, modes, tuple(shifts[k] for k in modes), (3, x.nnz - 2), targets
        sparse.mttkrp(out, -1, stack, stack, *walk, 0.5, 0.0, 0.0, 0, **variant)
        expected = 0.5 * naive.mttkrp(x.coords[:, 3:-2], values[3:-2], factors, mode)
        if filtered:
            expected[: targets[0] - 1] = 0
            expected[targets[1] - 1 :] = 0
        np.testing.assert_allclose(out, 1 + expected, atol=1e-10)
    model = np.full(x.nnz - 3, np.nan)
    sparse.predict(model, stack, coords, shifts, 3, **constants)
    np.testing.assert_allclose(model, naive.predict(factors, x.coords[:, 3:]), atol=1e-12)


def test_fibers_end_where_their_head_changes_or_the_batch_is_full():
    lengths = [3, 1, 2 * sparse.BATCH + 5, 7]
    coords = read_only(np.repeat(np.array([[0, 0, 1, 1], [4, 5, 5, 4], [9] * 4], np.int32), lengths, axis=1))
    starts = np.zeros(6, np.int64)
    assert ordering.find_fibers(starts, coords, (0, 1), (1, sum(lengths))) == 6
    assert np.diff(starts, append=sum(lengths)).tolist() == [2, 1, sparse.BATCH, sparse.BATCH, 5, 7]


def test_sort_by_mode_is_stable():
    x = random_tensor((9, 8, 7), 300)
    coords = np.empty_like(x.coords)
    values = np.empty(x.nnz)
    ordering.sort_by_mode(coords, values, np.zeros(8, np.int64), read_only(x.coords + 5), x.values, 2, 5)
    order = np.argsort(x.coords[2], kind="stable")
    assert np.array_equal(coords - 5, x.coords[:, order])
    assert np.array_equal(values, x.values[order])


def test_the_logarithm_is_good_to_rounding():
    random = np.random.default_rng(0)
    numbers = np.concatenate([10 ** random.uniform(-307, 308, 500), random.uniform(0.5, 2, 500), [1, 2, 0.5**0.5]])
    logs = [sum_of_logs(np.ones(1), numbers[i:], 1, 0.0) for i in range(numbers.size)]
    np.testing.assert_allclose(logs, np.log(numbers), rtol=1e-15)
    assert sum_of_logs(numbers[500:], numbers, 99, 3.0) == pytest.approx(numbers[500:599] @ np.log(numbers[:99] + 3))
