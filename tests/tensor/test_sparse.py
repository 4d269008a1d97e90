import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmbridge as sb
from shmbridge.tensor.sorting import sort_in_place, steps_between

LBNL = (1605, 4198, 1631, 4209, 868131)


@given(st.sampled_from([(3,), (2, 3), (2, 1, 2), LBNL, (3_000_000_000, 2), (2**62,) * 3]), st.data())
def test_entries_are_sorted_and_duplicates_summed(shape, data):
    cell = st.tuples(*(st.sampled_from([0, length // 2, length - 1]) for length in shape))
    entries = data.draw(st.lists(st.tuples(cell, st.integers(-3, 3)), min_size=1, max_size=30))
    expected = Counter()
    for coordinate, value in entries:
        expected[coordinate] += value
    x = sb.SparseTensor(np.array([c for c, _ in entries]).T, [v for _, v in entries], shape)
    assert list(zip(map(tuple, x.coords.T.tolist()), x.values, strict=True)) == sorted(expected.items())


def test_the_callers_arrays_are_left_alone():
    coords = np.array([[1, 0], [0, 1]], np.int32)
    values = np.array([1.0, 2.0])
    x = sb.SparseTensor(coords, values)
    assert (coords.tolist(), values.tolist(), x.shape) == ([[1, 0], [0, 1]], [1, 2], (2, 2))
    assert values.flags.writeable
    assert not x.values.flags.writeable


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_norm_neither_overflows_nor_vanishes(size):
    assert sb.SparseTensor([[0, 1]], [3 * size, 4 * size]).norm == pytest.approx(5 * size, rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("coords", "values", "shape", "message"),
    [
        ([[0, -1]], [1, 1], None, "negative, found -1"),
        ([[0, 1.5]], [1, 1], None, "whole numbers, found 1.5"),
        ([[0, 1]], [1, np.nan], None, r"finite, found nan at \(1,\)"),
        ([[0, 0]], [1e308, 1e308], None, "finite, found inf"),
        ([[0, 2]], [1, 1], (2,), "index 2 is outside mode 0"),
        ([[0, 0, 0], [1, 1, 1]], [1, 1], (2, 2, 2), "modes x nnz"),
        ([[0, 0], [1, 1]], [1, 1], (2, 2, 2), "2 rows for a shape of 3"),
        ([[0], [1, 2]], [1], None, "rectangular"),
        ([[0, 1]], np.ma.masked_equal([1, -999], -999), None, "masked"),
        ([[0]], [1j], None, "values real"),
        ([[0]] * 33, [1], None, "1 to 32 modes"),
        ([[2**63]], [1], None, "2\\^62"),
    ],
)
def test_bad_arrays_are_refused(coords, values, shape, message):
    with pytest.raises(sb.InputError, match=message):
        sb.SparseTensor(coords, values, shape)


@pytest.mark.parametrize("length", [7, 2**19, 2**40], ids=["positions in the key", "one key", "several keys"])
def test_sorting_agrees_with_pythons(length):
    coords = np.random.default_rng(0).integers(5, size=(3, 200)) * (length // 5)
    rows = sorted(map(tuple, coords.T.tolist()))
    values = coords.sum(axis=0).astype(float)
    sort_in_place(coords, values, (length,) * 3)
    assert list(map(tuple, coords.T.tolist())) == rows
    assert np.array_equal(values, coords.sum(axis=0))
    assert steps_between(coords[:, ::-1]).tolist() == [-(a != b) for a, b in itertools.pairwise(rows[::-1])]
