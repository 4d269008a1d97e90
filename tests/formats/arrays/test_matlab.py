"""The same variables in each version of MATLAB's files."""

import json

import h5py
import naive
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from helpers import in_process
from scipy.io.matlab import MatlabObject

import shmbridge as sb

DENSE = np.arange(24.0).reshape(4, 3, 2)
MATRIX = np.array([[0, 1.0, 0, 2], [3, 0, 0, 0], [0, 0, 0, 4]])
SPTENSOR = {
    "subs": np.array([[1.0, 1, 1], [4, 2, 2]]),
    "vals": np.array([[1.5], [2.5]]),
    "size": np.array([[4.0, 3, 2]]),
}


def matlab_object(class_name, fields):
    record = np.empty((1, 1), [(name, object) for name in fields])
    record[0, 0] = tuple(fields.values())
    return MatlabObject(record, class_name)


def save_hdf5(variables, header=b"MATLAB 7.3 MAT-file"):
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with open("x.mat", "r+b") as file:
        file.write(header)


def put(group, name, value):
    class_name = "double"
    if scipy.sparse.issparse(value):
        group.create_group(name).update(data=value.data, ir=np.uint64(value.indices), jc=np.uint64(value.indptr))
        group[name].attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
    elif isinstance(value, dict | MatlabObject):
        fields = value if isinstance(value, dict) else {key: value[key].item() for key in value.dtype.names}
        class_name = getattr(value, "classname", "struct")
        for key, field in fields.items():
            put(group.require_group(name), key, field)
    elif isinstance(value, str):
        class_name = "char"
        group[name] = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]
    else:
        group[name] = np.transpose(value)
    group[name].attrs["MATLAB_class"] = np.bytes_(class_name)


@pytest.fixture(params=["5", "7", "7.3"])
def save(request):
    if request.param == "7.3":
        return save_hdf5
    return lambda variables: scipy.io.savemat("x.mat", variables, do_compression=request.param == "7")


def test_the_only_array_of_several_modes_is_picked_and_named(save, caplog):
    caplog.set_level("INFO", "shmbridge")
    holed = np.where(DENSE == 5, np.nan, DENSE)
    save({"eem": {"data": holed, "name": "water"}, "axis": np.ones((1, 4))})
    x = sb.read("x.mat")
    np.testing.assert_array_equal(x.array, holed)
    assert x.has_unknown
    assert "picked the array eem.data (4 x 3 x 2)" in caplog.text


def test_a_sparse_matrix_beside_a_dense_one(save):
    save({"A": scipy.sparse.csc_array(MATRIX), "limits": np.eye(2)})
    with pytest.raises(sb.InputError, match=r"pick one with `variable`: A \(3 x 4\), limits \(2 x 2\)"):
        sb.read("x.mat")
    assert naive.dense(sb.read("x.mat", variable="A")).tolist() == MATRIX.tolist()


def test_nan_in_a_sparse_matrix_is_a_missing_cell(save):
    save({"x": scipy.sparse.csc_array([[0, np.nan], [2.0, 0]])})
    x = sb.read("x.mat")
    assert x.values.tolist() == [2]
    assert x.missing_cells.tolist() == [[0], [1]]


@pytest.mark.parametrize("value", [SPTENSOR, matlab_object("sptensor", SPTENSOR | {"type": "sparse"})])
def test_an_sptensor_is_a_sparse_tensor(save, value):
    save({"X": value})
    x = sb.read("x.mat")
    assert x.shape == (4, 3, 2)
    assert x.coords.T.tolist() == [[0, 0, 0], [3, 1, 1]]
    assert x.values.tolist() == [1.5, 2.5]
    assert x.unlisted == "zeros"


def test_an_incomplete_sptensor_is_not_filled_with_zeros(save):
    subscripts = np.argwhere(np.ones((6, 5)))[:-1] + 1.0
    fields = {"subs": subscripts, "vals": subscripts.prod(axis=1, keepdims=True), "size": [[6.0, 5]]}
    save({"X": matlab_object("sptensor", fields | {"type": "incomplete"})})
    assert json.loads(in_process("info", "x.mat", "--json"))["missing"] == 1
    in_process("convert", "x.mat", "x.npz")
    for x in sb.read("x.mat"), sb.read("x.mat", missing="unlisted"), sb.read("x.npz"):
        assert x.unlisted == "unknown"
    assert sb.decompose(sb.read("x.mat"), 1)[...][5, 4] == pytest.approx(30, rel=0.01)


def test_an_sptensor_with_subscripts_beyond_its_size(save):
    save({"X": SPTENSOR | {"size": np.array([[3.0, 3, 2]])}})
    with pytest.raises(sb.InputError, match="subscripts outside its size"):
        sb.read("x.mat")


def test_a_tensor_keeps_its_last_mode_of_length_one(save):
    save({"X": matlab_object("tensor", {"data": DENSE, "size": np.array([[4.0, 3, 2, 1]])})})
    assert sb.read("x.mat").array.tolist() == DENSE[..., None].tolist()
    assert sb.read("x.mat", variable="X.data").shape == DENSE.shape


def test_the_core_of_a_ttensor_is_not_taken_for_the_data(save):
    core = matlab_object("tensor", {"data": DENSE, "size": np.array([[4.0, 3, 2]])})
    save({"T": matlab_object("ttensor", {"core": core})})
    with pytest.raises(sb.InputError, match="no array of real numbers that could be a tensor"):
        sb.read("x.mat")


def test_a_complex_matrix_is_not_passed_over_for_a_vector(save):
    save({"Z": MATRIX * 1j, "axis": np.ones((1, 4))})
    with pytest.raises(sb.InputError, match="found complex"):
        sb.read("x.mat")


@pytest.mark.parametrize("value", [MATRIX, np.int16(MATRIX), scipy.sparse.csc_array(MATRIX)])
def test_version_4(value):
    scipy.io.savemat("x.mat", {"A": value}, format="4")
    x = sb.read("x.mat")
    assert (x.array if x.is_dense else naive.dense(x)).tolist() == MATRIX.tolist()


def test_an_early_hdf5_file_has_its_axes_reversed_too():
    save_hdf5({"X": DENSE}, b"MATLAB 7.0 MAT-file")
    assert sb.read("x.mat").array.tolist() == DENSE.tolist()


@pytest.mark.parametrize("mark", ["MATLAB_empty", "MATLAB_object_decode"])
def test_numbers_that_stand_for_something_else_are_no_data(mark):
    save_hdf5({"X": np.uint32([[3, 1]])})
    with h5py.File("x.mat", "r+") as file:
        file["X"].attrs[mark] = 1
    with pytest.raises(sb.InputError, match="no array of real numbers"):
        sb.read("x.mat")
