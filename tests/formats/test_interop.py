import naive
import numpy as np
import pytest
import scipy.sparse
import sparse
import tensorly
from helpers import is_same_tensor, planted, random_tensor

import shmbridge as sb

X, MODEL = random_tensor((5, 4, 9), 20), planted((5, 4, 9), 2)


@pytest.mark.parametrize(
    ("convert", "densify"),
    [
        (sb.to_scipy, lambda theirs: theirs.toarray()),
        (sb.to_pydata, lambda theirs: theirs.todense()),
        (sb.to_tensorly, lambda theirs: theirs.todense()),
        (sb.to_pyttb, lambda theirs: theirs.full().data),
    ],
)
def test_sparse_tensors_go_there_and_back(convert, densify):
    assert np.array_equal(densify(convert(X)), naive.dense(X)) and is_same_tensor(sb.as_tensor(convert(X)), X)


@pytest.mark.parametrize(
    ("convert", "densify"), [(sb.to_pyttb, lambda theirs: theirs.full().data), (sb.to_tensorly, tensorly.cp_to_tensor)]
)
def test_models_and_dense_tensors_go_there_and_back(convert, densify):
    full = naive.full(MODEL)
    assert densify(convert(MODEL)) == pytest.approx(full) and np.array_equal(
        naive.full(sb.as_model(convert(MODEL))), full
    )
    assert np.array_equal(sb.as_tensor(convert(full)).array, full)


def test_decompose_takes_them_as_they_are():
    expected = sb.decompose(X, init=MODEL, max_iters=2).fit
    assert sb.decompose(sb.to_pydata(X), init=sb.to_pyttb(MODEL), max_iters=2).fit == expected
    assert sb.as_tensor(scipy.sparse.csr_matrix([[0, 2]])).coords.tolist() == [[0], [1]]


def test_what_would_change_meaning_is_refused():
    with pytest.raises(sb.InputError, match="fill value is 1"):
        sb.as_tensor(sparse.COO([[0]], [2.0], (3,), fill_value=1.0))
    with pytest.raises(sb.InputError, match="real"):
        sb.as_tensor(scipy.sparse.coo_array([[1j]]))
