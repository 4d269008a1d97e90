"""A Zarr store's fill value marks missing cells only where xarray meant it to."""

import numpy as np
import pytest
import xarray
import zarr
from formats.arrays.samples import IGNORE_LIBRARY_WARNINGS

import shmbridge as sb
from shmbridge.formats.arrays import variables

pytestmark = IGNORE_LIBRARY_WARNINGS


def test_a_store_may_be_one_bare_array():
    zarr.save_array("bare.zarr", np.eye(4))
    assert np.array_equal(sb.read("bare.zarr").array, np.eye(4))  # Its fill value is a zero, and marks no gap.


@pytest.mark.parametrize("version", [2, 3])
def test_zarrs_own_fill_value_is_no_mask(version):
    zarr.ones((3, 3), store="ones.zarr", zarr_format=version)
    assert sb.read("ones.zarr").array.tolist() == np.ones((3, 3)).tolist()
    names = {"attributes": {"_ARRAY_DIMENSIONS": ["t", "x"]}} if version == 2 else {"dimension_names": ["t", "x"]}
    group = zarr.open_group("counts.zarr", zarr_format=version)
    group.create_array("counts", data=np.int32([[0, 2], [3, 0]]), fill_value=0, **names)
    assert sb.read("counts.zarr").array.tolist() == [[0, 2], [3, 0]]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("path", ["x.zarr", "x.zarr/v"])
@pytest.mark.parametrize("encoding", [{"_FillValue": -999.0}, {"dtype": "u2", "scale_factor": 0.5, "_FillValue": 0}])
def test_xarrays_fill_value_in_zarr_is_a_mask(version, path, encoding):
    array = xarray.DataArray([[1, np.nan], [2.5, 3]], dims=["t", "x"], name="v")
    array.to_zarr("x.zarr", zarr_format=version, encoding={"v": encoding})
    np.testing.assert_array_equal(sb.read(path).array, array)


def test_zeros_that_xarray_would_mask_get_one_warning_with_a_cure(caplog, monkeypatch):
    monkeypatch.setattr(variables, "PIECE_CELLS", 2)
    array = xarray.DataArray([[1, np.nan], [np.nan, 3]], dims=["t", "x"], name="v")
    array.to_zarr("x.zarr", zarr_format=2, encoding={"v": {"dtype": "i2", "_FillValue": 0, "chunks": (1, 2)}})
    assert sb.read("x.zarr").array.tolist() == [[1, 0], [0, 3]]
    assert caplog.text.count("give the array the attribute missing_value=0") == 1
    zarr.open_array("x.zarr/v").attrs["missing_value"] = 0
    zarr.consolidate_metadata("x.zarr")
    np.testing.assert_array_equal(sb.read("x.zarr").array, array)


@pytest.mark.parametrize(
    ("least", "fill_value", "attributes"),
    [
        (0, 0, {}),
        (1, 0, {"_ARRAY_DIMENSIONS": ["t", "x"]}),
        (0, None, {"_ARRAY_DIMENSIONS": ["t", "x"]}),
        (0, 0, {"_ARRAY_DIMENSIONS": ["t", "x"], "missing_value": 0}),
        (0, 0, {"_ARRAY_DIMENSIONS": ["t", "x"], "add_offset": 0}),
    ],
)
def test_no_warning_where_no_zero_is_in_doubt(least, fill_value, attributes, caplog):
    data = np.int16([[least, 2], [3, 4]])
    zarr.create_array("x.zarr", data=data, zarr_format=2, fill_value=fill_value, attributes=attributes)
    assert np.nansum(sb.read("x.zarr").array) == least + 9
    assert "read as data" not in caplog.text
