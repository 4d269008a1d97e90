"""Attributes for packing, fill values and valid ranges are applied as the CF conventions say."""

import json

import netCDF4
import numpy as np
import pytest
import xarray
from formats.arrays.samples import ARRAY, HOLED, IGNORE_LIBRARY_WARNINGS, WRITERS
from helpers import in_process

import shmbridge as sb

pytestmark = IGNORE_LIBRARY_WARNINGS


def write_stored(row, attributes, kind="NETCDF4", **options):
    """Write a NetCDF file whose only row holds these very numbers."""
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        dimensions = file.createDimension("a", 1), file.createDimension("b", len(row))
        variable = file.createVariable("v", row.dtype, dimensions, **options)
        variable[:] = row
        variable.setncatts(attributes)


@pytest.mark.parametrize("name", WRITERS)
def test_packed_values_fill_values_and_coordinates(name):
    packing = {"heat": {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -32768}}
    dataset = xarray.Dataset({"heat": ARRAY, "cost": ARRAY[:, 0, 0].drop_vars(["depth", "dye"])})
    WRITERS[name](dataset, name, encoding=packing)
    x = sb.read(name)
    assert x.labels == sb.as_tensor(ARRAY).labels
    assert x.array == pytest.approx(HOLED, abs=1e-3, nan_ok=True)
    assert json.loads(in_process("info", name, "--json"))["missing"] == np.isnan(HOLED).sum()
    assert sb.read(name, variable="cost").shape == (6,)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attributes", "odd"),
    [
        ("f4", {}, np.nan),
        ("i2", {"scale_factor": 0.5}, np.nan),
        ("f4", {"missing_value": -999.9}, -999.9),
        ("f8", {"valid_range": [0.0, 50.0]}, 51),
        ("i2", {"scale_factor": 0.5, "valid_max": np.int16(100)}, 51),
        ("i2", {"scale_factor": 0.5, "valid_range": [0.0, 50.0]}, 51),
        ("i2", {"scale_factor": -0.5, "valid_min": np.int16(-80)}, 40.5),
        ("i2", {"scale_factor": 0.5, "valid_range": np.int32([0, 65535])}, -1),
        ("i2", {"scale_factor": 0.001, "_Unsigned": "true", "valid_range": np.int16([0, -15536])}, 51),
    ],
)
def test_every_way_to_mark_a_cell_as_unknown(kind, dtype, attributes, odd):
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        variable = file.createVariable("v", dtype, [file.createDimension(name, 2) for name in "ab"])
        variable.setncatts(attributes)
        variable[:] = np.ma.masked_invalid([[0, 1.5], [40, odd]])
    expected = [[0, 1.5], [40, np.nan]]
    np.testing.assert_array_equal(sb.read("x.nc").array, expected)
    if any(name.startswith("valid") for name in attributes):
        with xarray.open_dataarray("x.nc") as array:
            np.testing.assert_array_equal(sb.as_tensor(array).array, expected)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("row", "attributes", "expected"),
    [
        (np.int16([30000]), {"add_offset": np.int16(10000)}, [40000]),
        (np.int16([30001]), {"scale_factor": np.int16(10001)}, [300040001]),
        (np.float32([1.5]), {"scale_factor": np.int32(1), "add_offset": np.int32(0)}, [1.5]),
        (np.int32([2**24 + 1]), {"scale_factor": np.float32(1), "add_offset": np.float32(0)}, [2**24 + 1]),
        (np.int32([2**24 + 1]), {"scale_factor": np.float32(0.5)}, [2**23 + 0.5]),
        (np.float64([0.1]), {"scale_factor": np.float32(1), "add_offset": np.float32(0)}, [0.1]),
        (np.float32([5, 6]), {"scale_factor": np.float32(10), "valid_range": np.int32([0, 5])}, [50, np.nan]),
        (np.int16([-2, -1]), {"_Unsigned": "true", "missing_value": np.int16(-1)}, [65534, np.nan]),
        (np.int16([-2, -1]), {"_Unsigned": "True", "missing_value": np.int32(65535)}, [65534, np.nan]),
        (np.int16([-1, 1]), {"missing_value": np.int32(65535)}, [-1, 1]),
    ],
)
def test_the_types_of_the_attributes_do_not_spoil_the_values(kind, row, attributes, expected):
    write_stored(row, attributes, kind)
    np.testing.assert_array_equal(sb.read("x.nc").array, np.float64([expected]))
    packed = xarray.load_dataarray("x.nc", mask_and_scale=False)
    np.testing.assert_array_equal(sb.as_tensor(packed).array, np.float64([expected]))


@pytest.mark.parametrize("name", ["scale_factor", "add_offset"])
@pytest.mark.parametrize("value", ["x", [1.0, 2.0]])
def test_a_scale_or_offset_that_is_not_one_number_is_refused(name, value):
    write_stored(np.int16([1, 2]), {name: value})
    with pytest.raises(sb.InputError, match=f"{name} must be one number"):
        sb.read("x.nc")
    with pytest.raises(sb.InputError, match=f"{name} must be one number"):
        sb.as_tensor(xarray.DataArray(np.eye(2), attrs={name: value}))


@pytest.mark.parametrize(("fill_value", "expected"), [(None, np.nan), (False, 65535), (7, 65535)])
@pytest.mark.parametrize("attributes", [{}, {"valid_min": 0.0}])
def test_the_default_fill_value_is_missing_only_where_cells_are_filled_with_it(fill_value, expected, attributes):
    write_stored(np.uint16([1, 65535]), attributes, fill_value=fill_value)
    np.testing.assert_array_equal(sb.read("x.nc").array, [[1, expected]])


def test_no_byte_is_a_fill_value_by_default():
    xarray.DataArray(np.uint8([[0, 255], [1, 2]])).to_netcdf("x.nc")
    assert sb.read("x.nc").array.tolist() == [[0, 255], [1, 2]]
