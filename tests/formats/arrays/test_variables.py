import json
import os
import sys
import tarfile
import threading
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import xarray
import zarr
from helpers import SHMBRIDGE, in_process, planted, relative_error

import shmbridge as sb
from shmbridge.formats.arrays import variables
from shmbridge.jobs.read import Source, read_tensor
from shmbridge.tensor import Box

WHOLE = planted((6, 9, 4), 2)[...]
HOLED = np.where(np.arange(WHOLE.size).reshape(WHOLE.shape) % 11, WHOLE, np.nan)
COORDS = {
    "day": np.arange("2024-02-27", "2024-03-04", dtype="M8[D]"),
    "depth": np.float32(0.1) * np.arange(9, dtype="f4"),
}
ARRAY = xarray.DataArray(HOLED, COORDS | {"dye": list("abcd")}, ["day", "depth", "dye"], "heat")
WRITERS = {
    "classic.nc": lambda data, name, **more: data.to_netcdf(name, format="NETCDF3_CLASSIC", **more),
    "x.nc": lambda data, name, **more: data.to_netcdf(name, **more),
    "x.zarr": lambda data, name, **more: data.to_zarr(name, consolidated=False, **more),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::RuntimeWarning")


def test_a_data_array_brings_its_labels_and_its_gaps():
    model = sb.decompose(ARRAY, 2)
    assert model.labels.names == ARRAY.dims
    assert model.labels["day"][2] == "2024-02-29"
    assert model.labels["depth"][1] == "0.1"
    assert relative_error(WHOLE, model[...]) < 1e-4 and sb.diagnose(model, ARRAY).explained > 0.9999
    assert sb.decompose(ARRAY.copy(data=WHOLE), 2, method="tucker").error < 1e-9
    with pytest.raises(sb.InputError, match="needs every cell to be known"):
        sb.decompose(ARRAY, 2, method="tucker")
    with pytest.raises(sb.InputError, match="pick one variable"):
        sb.as_tensor(xarray.Dataset({"a": ARRAY, "b": ARRAY}))


def test_masked_cells_are_missing_also_after_saving_and_over_the_bridge():
    masked = np.ma.masked_array(np.where(np.isnan(HOLED), -999, WHOLE), np.isnan(HOLED))
    sb.write(masked, "x.npz")
    expected = sb.decompose(HOLED, 2, missing="nan").fit
    assert sb.decompose(masked, 2).fit == sb.decompose(sb.read("x.npz"), 2).fit == expected
    with sb.publish(masked, 2, "x.meta", rank=2), sb.attach("x.meta") as x:
        assert sb.decompose(x).fit == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_packed_values_fill_values_and_coordinates(name):
    packing = {"heat": {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -32768}}
    WRITERS[name](
        xarray.Dataset({"heat": ARRAY, "cost": ARRAY[:, 0, 0].drop_vars(["depth", "dye"])}), name, encoding=packing
    )
    x = sb.read(name)
    assert x.labels == sb.as_tensor(ARRAY).labels and x.array == pytest.approx(HOLED, abs=1e-3, nan_ok=True)
    assert json.loads(in_process("info", name, "--json"))["missing"] == np.isnan(HOLED).sum()
    assert sb.read(name, variable="cost").shape == (6,)


def test_groups_and_plain_arrays():
    with h5py.File("x.h5", "w") as file:
        file["run/a"] = np.eye(3)
        file["run/b"] = WHOLE.astype(">f4")
        file["note"] = "text"
    with pytest.raises(sb.InputError, match=r"pick one with `variable`: run/a \(3 x 3\), run/b \(6 x 9 x 4\)"):
        sb.read("x.h5")
    assert (
        sb.read("x.h5", variable="/run/b").array == pytest.approx(WHOLE)
        and sb.read("x.h5", variable="run/a").labels.are_plain
    )
    zarr.save_array("bare.zarr", np.eye(4))
    assert np.array_equal(sb.read("bare.zarr").array, np.eye(4))  # its fill value is a zero, and no gap
    xarray.DataArray(
        np.eye(2), {"t": ("t", [1.0, 2.5], {"units": "months since the flood"})}, ["t", "u"], "v"
    ).to_netcdf("t.nc")
    assert sb.read("t.nc").labels["t"] == ("1", "2.5")


def test_procs_read_their_own_slabs(processes):
    ARRAY.to_netcdf("x.nc", encoding={"heat": {"chunksizes": (4, 2, 4), "zlib": True}})
    processes.run(*SHMBRIDGE, "run", "x.nc", "-n", 2, "--rank", 2, "-o", "m.npz")
    model = sb.load_model("m.npz")
    assert relative_error(WHOLE, model[...]) < 1e-4 and model.labels.names == ARRAY.dims


@pytest.mark.parametrize("name", ["classic.nc", "x.nc", "x.mat"])
def test_a_file_that_is_cut_short_is_refused(name):
    WRITERS[name](ARRAY.drop_vars(ARRAY.coords), name) if name in WRITERS else scipy.io.savemat(name, {"X": WHOLE})
    Path(name).write_bytes(Path(name).read_bytes()[:-800])
    with pytest.raises(sb.InputError, match=name):
        sb.read(name)


def test_a_missing_library_is_named(monkeypatch):
    ARRAY.to_netcdf("x.nc")
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    with pytest.raises(sb.InputError, match=r"package netCDF4 .* shmbridge\[arrays\]"):
        sb.read("x.nc")


@pytest.mark.parametrize("fit", [{}, {"center": "dye"}, {"method": "tucker"}, {"method": "ht"}])
def test_results_come_back_labelled(fit):
    model = sb.decompose(ARRAY.copy(data=WHOLE), 2, **fit)
    frame, dataset = model.to_pandas("day"), model.to_xarray()
    assert frame.loc["2024-02-29", 2] == model.factors[0][2, 1] == dataset["factor_day"].sel(day="2024-02-29")[1]
    assert dataset["depth"].values[1] == 0.1 and dataset.attrs["fit"] == model.fit
    if fit.get("method") != "ht":
        parts = dataset.get("weights", dataset.get("core")), *(dataset[f"factor_{name}"] for name in ARRAY.dims)
        rebuilt = xarray.dot(*parts, dim=parts[0].dims) + dataset.get("offsets", 0)
        assert rebuilt.transpose(*ARRAY.dims).values == pytest.approx(model[...])
    dataset.to_netcdf("model.nc")
    assert list(sb.Model([1], [np.ones((2, 1))], labels=[["007", "8"]]).to_pandas(0).index) == ["007", "8"]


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


def write_stored(row, attributes, kind="NETCDF4", **options):
    """Write a NetCDF file whose only row holds these very numbers."""
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        dimensions = file.createDimension("a", 1), file.createDimension("b", len(row))
        variable = file.createVariable("v", row.dtype, dimensions, **options)
        variable[:] = row
        variable.setncatts(attributes)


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


def test_a_file_of_h5netcdf_may_have_the_filters_of_h5py():
    with h5py.File("x.nc", "w") as file:
        file.attrs["_NCProperties"] = np.bytes_("version=2,h5netcdf=1.9.0,hdf5=2.0.0,h5py=3.16.0")
        array = file.create_dataset("v", data=np.ones((2, 500)), compression="lzf")
        file["t"] = [10, 20]
        file["t"].make_scale("t")
        file.create_dataset("x", (500,), "f4").make_scale("This is a netCDF dimension but not a netCDF variable.")
        for axis, name in zip(array.dims, "tx", strict=True):
            axis.attach_scale(file[name])
    x = sb.read("x.nc")
    assert x.array.sum() == 1000
    assert x.labels.by_name() == {"t": ("10", "20"), "x": None}


@pytest.mark.parametrize("name", WRITERS)
def test_truth_values_as_labels(name):
    WRITERS[name](xarray.DataArray(np.eye(2), {"wet": [True, False]}, ["wet", "x"], "v"), name)
    assert sb.read(name).labels["wet"] == ("True", "False")


def test_long_integers_as_labels_keep_their_digits():
    xarray.DataArray(np.eye(2), {"id": [2**60, 2**60 + 1]}, ["id", "x"], "v").to_netcdf("x.nc")
    assert sb.read("x.nc").labels["id"] == (str(2**60), str(2**60 + 1))


def test_hdf5_with_a_fill_value_and_a_scale_on_one_axis():
    with h5py.File("x.h5", "w") as file:
        array, file["time"] = file.create_dataset("v", (2, 2), "i4", fillvalue=-9999), [5, 6]
        file["time"].make_scale()
        array.dims[0].attach_scale(file["time"])
        array[0] = [0, 2**30 + 1]
    assert np.array_equal(sb.read("x.h5").array, [[0, 2**30 + 1], [np.nan] * 2], equal_nan=True)


def test_the_range_of_a_file_does_not_apply_to_values_computed_from_it(caplog):
    xarray.DataArray([[280.0, 290], [300, 310]], attrs={"valid_range": [200, 330]}).to_netcdf("x.nc")
    anomalies = xarray.load_dataarray("x.nc") - 295
    assert sb.as_tensor(anomalies.assign_attrs(valid_range=[200, 330])).array.tolist() == [[-15, -5], [5, 15]]
    assert "4 cells lie outside the array's valid range, and are kept" in caplog.text


def test_values_changed_in_place_are_kept_if_most_leave_the_range(caplog):
    kelvin = [[280, 290, 430], [np.nan] * 3]
    xarray.DataArray(kelvin, attrs={"valid_range": [150, 350]}).to_netcdf("x.nc")
    changed = xarray.load_dataarray("x.nc")
    copied = changed.copy(data=changed.values - 273)
    changed -= 273
    for celsius in changed, copied:
        caplog.clear()
        np.testing.assert_array_equal(sb.as_tensor(celsius).array, [[7, 17, 157], [np.nan] * 3])
        assert "2 cells lie outside the array's valid range, and are kept, since they are most" in caplog.text


def test_the_cure_for_a_range_that_does_not_apply(caplog):
    xarray.DataArray([[1.0, 2, 9]], attrs={"valid_max": 5}).to_netcdf("x.nc")
    array = xarray.load_dataarray("x.nc")
    np.testing.assert_array_equal(sb.as_tensor(array).array, [[1, 2, np.nan]])
    assert "to keep them, delete its attribute valid_max" in caplog.text
    assert sb.as_tensor(array.drop_encoding()).array.tolist() == [[1, 2, 9]]
    del array.attrs["valid_max"]
    assert sb.as_tensor(array).array.tolist() == [[1, 2, 9]]


def test_a_data_array_that_is_still_packed_is_unpacked():
    array = xarray.DataArray(np.int16([[2, -1]]), attrs={"_FillValue": -1, "scale_factor": 0.5})
    np.testing.assert_array_equal(sb.as_tensor(array).array, [[1, np.nan]])


def test_no_byte_is_a_fill_value_by_default():
    xarray.DataArray(np.uint8([[0, 255], [1, 2]])).to_netcdf("x.nc")
    assert sb.read("x.nc").array.tolist() == [[0, 255], [1, 2]]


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


def test_zstandard_needs_no_earlier_import(processes):
    with netCDF4.Dataset("x.nc", "w") as file:
        dimensions = [file.createDimension(name, 100) for name in "ab"]
        file.createVariable("v", "f4", dimensions, compression="zstd")[:] = 2
    processes.run("env", "-u", "HDF5_PLUGIN_PATH", *SHMBRIDGE, "convert", "x.nc", "x.npy")
    assert np.load("x.npy").sum() == 20_000


@pytest.mark.parametrize("name", WRITERS)
def test_arrays_that_describe_the_tensor_are_not_taken_for_it(name, caplog):
    caplog.set_level("INFO", "shmbridge")
    dataset = xarray.Dataset(
        {
            "heat": (["y", "x"], np.eye(2), {"grid_mapping": "polar stereographic"}),
            "y_bounds": (["y", "end"], [[0, 1], [1, 2]]),
        },
        {"y": ("y", [0.5, 1.5], {"bounds": "y_bounds"}), "latitude": (["y", "x"], [[60, 61], [62, 63]])},
    )
    WRITERS[name](dataset, name)
    assert sb.read(name).array.tolist() == [[1, 0], [0, 1]]
    assert "picked the array heat (2 x 2)" in caplog.text
    assert sb.read(name, variable="latitude").array.sum() == 246


def test_a_group_takes_its_coordinates_from_above():
    xarray.Dataset(coords={"t": [10, 20]}).to_netcdf("x.nc")
    xarray.Dataset({"v": (["t", "x"], np.eye(2))}).to_netcdf("x.nc", mode="a", group="run/first")
    assert sb.read("x.nc").labels.by_name() == {"t": ("10", "20"), "x": None}


def test_a_file_that_xarray_holds_open_can_be_read_again_and_again(processes):
    ARRAY.to_netcdf("x.nc")
    script = """
import shmbridge, xarray
held = xarray.open_dataarray("x.nc")
for _ in range(3):
    assert shmbridge.read("x.nc").labels["dye"] == tuple("abcd")
assert held.load().shape == xarray.load_dataarray("x.nc").shape
"""
    processes.run(sys.executable, "-c", script, env={"MALLOC_PERTURB_": "165"})  # so that a use after free shows


@pytest.mark.parametrize("user_block", [0, 512, 4096])
def test_hdf5_with_members_that_are_no_tensors(user_block):
    with h5py.File("x.h5", "w", userblock_size=user_block) as file:
        file["x"] = np.arange(6).reshape(2, 3)
        file["type"] = np.dtype("f4")
        file["nothing"] = h5py.Empty("f8")
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["elsewhere"] = h5py.ExternalLink("absent.h5", "/x")
        file.create_dataset("ragged", (2, 2), h5py.vlen_dtype("i4"))
    assert sb.read("x.h5").array.tolist() == [[0, 1, 2], [3, 4, 5]]
    with tarfile.open("x.tar", "w") as archive:
        archive.add("x.h5")
    with pytest.raises(sb.InputError, match="a tar archive"):
        sb.read("x.tar")


def test_hdf5_with_scales_on_all_axes():
    with h5py.File("x.h5", "w") as file:
        file["run/v"] = np.int16([[2, 4], [6, -1]])
        file["run/v"].attrs.update({"scale_factor": [0.5], "missing_value": -1})
        file["axes/day"] = [0, 1]
        file["axes/day"].attrs["units"] = np.bytes_("days since 2024-02-28")
        file["axes/dye"] = ["red", "blue"]
        for axis, name in zip(file["run/v"].dims, ["axes/day", "axes/dye"], strict=True):
            file[name].make_scale()
            axis.attach_scale(file[name])
    x = sb.read("x.h5")
    np.testing.assert_array_equal(x.array, [[1, 2], [3, np.nan]])
    assert x.labels.by_name() == {"day": ("2024-02-28", "2024-02-29"), "dye": ("red", "blue")}


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize(("rows", "names"), [(2, "v"), (None, "v"), (None, "uv")])
def test_a_tiny_classic_file_is_read_only_if_it_has_all_its_values(kind, rows, names):
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        file.title = "tiny"
        dimensions = file.createDimension("a", rows), file.createDimension("b", 3)
        for name in names:
            file.createVariable(name, "i2", dimensions)[:] = [[1, 2, 3], [4, 5, 0x7777]]
    data = Path("x.nc").read_bytes()
    end = data.rindex(b"\x77\x77") + 2
    Path("x.nc").write_bytes(data[:end])
    assert sb.read("x.nc", variable="v").array.tolist() == [[1, 2, 3], [4, 5, 0x7777]]
    for size in range(4, end):
        Path("x.nc").write_bytes(data[:size])
        with pytest.raises(sb.InputError, match="cut short"):
            sb.read("x.nc", variable="v")


def test_pieces_stay_small_and_split_no_chunk(monkeypatch):
    monkeypatch.setattr(variables, "PIECE_CELLS", 30)
    ARRAY.to_netcdf("x.nc", encoding={"heat": {"chunksizes": (4, 2, 2)}})
    slab = Box([(0, 6), (3, 9), (0, 4)])
    found = np.zeros_like(HOLED)
    for box, values in read_tensor(Source("x.nc", in_place=True)).stored.pieces(slab):
        assert box.cells <= 30
        assert box[0] in [(0, 4), (4, 6)]
        assert box[1][0] in (3, 4, 6, 8)
        found[box.slices()] += values
    assert not found[:, :3].any()
    np.testing.assert_array_equal(found[:, 3:], HOLED[:, 3:])


def test_a_filter_that_is_not_installed_is_named():
    with h5py.File("x.h5", "w") as file:
        array = file.create_dataset("v", (2, 2), "f8", chunks=(2, 2), compression=300, allow_unknown_filter=True)
        array.id.write_direct_chunk((0, 0), b"packed")
    with pytest.raises(sb.InputError, match="filter 300, which is not installed"):
        sb.read("x.h5")


def test_netcdf_comes_through_a_pipe():
    ARRAY.to_netcdf("x.nc")
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[Path("x.nc").read_bytes()]).start()
    np.testing.assert_array_equal(sb.read("pipe").array, HOLED)
