"""Matrix Market text that lists a triangle or a pattern."""

from pathlib import Path

import naive
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import shmbridge as sb

LOWER = np.array([[0, 0, 0, 0], [1.5, 0, 0, 0], [0, -2, 0, 0], [4, 5, 6, 0]])


@pytest.mark.parametrize("form", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("symmetry", "matrix"),
    [("symmetric", LOWER + LOWER.T + np.diag([1, 2, 3, 4])), ("skew-symmetric", LOWER - LOWER.T)],
)
def test_what_scipy_writes(form, symmetry, matrix):
    scipy.io.mmwrite("x.mtx", form(matrix), symmetry=symmetry)
    x = sb.read("x.mtx")
    assert (x.array if x.is_dense else naive.dense(x)).tolist() == matrix.tolist()


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("value", ["1.5D+01", "1.5+01", "1,5", "15kg", "1.5.2"])
def test_no_value_is_read_in_part(symmetry, value):
    Path("x.mtx").write_text(f"%%MatrixMarket matrix coordinate real {symmetry}\n2 2 1\n2 1 {value}\n")
    with pytest.raises(sb.InputError, match="line 3: expected"):
        sb.read("x.mtx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("array real symmetric\n2 2\n1\n1.5D+01\n3\n", "line 4: expected a finite number"),
        ("array real symmetric\n2 2\n1\n2\n2\n3\n", "has 3 values, but the file holds 4"),
        ("array pattern general\n2 2\n1\n", "cannot be an array"),
        ("coordinate real symmetric\n2 3 1\n2 1 5\n", "cannot have the shape 2 x 3"),
        ("coordinate real symmetric\n2 2 1\n2 1 5 7\n", "line 3: expected 2 indices"),
        ("coordinate real symmetric\n2 2 2\n2 1 5\n1 2 5\n", r"has both \(2, 1\) and \(1, 2\)"),
        ("coordinate real symetric\n2 2 1\n2 1 5\n", "found 'symetric'"),
        ("coordinate pattern general\n2 2 1\n2 3\n", "a whole column from 1 to 2, found 3"),
        ("coordinate pattern general\n2 2 1\n2 1 5\n", "line 3: a pattern lists a row and a column"),
    ],
)
def test_refusals(text, message):
    Path("x.mtx").write_text(f"%%MatrixMarket matrix {text}")
    with pytest.raises(sb.InputError, match=message):
        sb.read("x.mtx")


@pytest.mark.parametrize("banner", ["%MatrixMarket", "%% MatrixMarket"])
def test_a_mistyped_banner_does_not_turn_the_sizes_into_an_entry(banner):
    Path("x.mtx").write_text(f"{banner} matrix coordinate real general\n2 2 1\n2 1 5\n")
    assert naive.dense(sb.read("x.mtx")).tolist() == [[0, 0], [5, 0]]
