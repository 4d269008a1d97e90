import json
import sys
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
    assert (
        model.labels.names == ARRAY.dims
        and model.labels["day"][2] == "2024-02-29"
        and model.labels["depth"][1] == "0.1"
    )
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
        file["run/a"], file["run/b"], file["note"] = np.eye(3), WHOLE.astype(">f4"), "text"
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


def test_matlab_files():
    scipy.io.savemat("x.mat", {"X": HOLED, "axis": np.arange(6), "name": "eem"}, do_compression=True)
    assert np.array_equal(sb.read("x.mat").array, HOLED, equal_nan=True) and sb.read("x.mat").has_unknown
    scipy.io.savemat("y.mat", {"eem": {"data": WHOLE[:1]}, "S": scipy.sparse.eye_array(3)})
    assert sb.read("y.mat", variable="eem.data").shape == (1, 9, 4) and sb.read("y.mat", variable="S").nnz == 3
    with h5py.File("z.mat", "w", userblock_size=512) as file:
        file["X"] = WHOLE.T
    with open("z.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert np.array_equal(sb.read("z.mat").array, WHOLE)


@pytest.mark.parametrize("name", ["classic.nc", "x.nc", "x.mat"])
def test_a_file_that_is_cut_short_is_refused(name):
    WRITERS[name](ARRAY.drop_vars(ARRAY.coords), name) if name in WRITERS else scipy.io.savemat(name, {"X": WHOLE})
    Path(name).write_bytes(Path(name).read_bytes()[:-800])
    with pytest.raises(sb.InputError, match=name):
        sb.read(name)


def test_a_missing_library_is_named(monkeypatch):
    ARRAY.to_netcdf("x.nc")
    monkeypatch.setitem(sys.modules, "h5netcdf", None)
    with pytest.raises(sb.InputError, match=r"package h5netcdf .* shmbridge\[arrays\]"):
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
        ("f4", {}, np.ma.masked),
        ("i2", {"scale_factor": 0.5}, np.ma.masked),
        ("f4", {"missing_value": -999.9}, -999.9),
        ("f8", {"valid_range": [0.0, 50.0]}, 51),
        ("i2", {"scale_factor": 0.5, "valid_max": np.int16(100)}, 51),
        ("i2", {"scale_factor": 0.5, "valid_range": [0.0, 50.0]}, 51),
    ],
)
def test_every_way_to_mark_a_cell_as_unknown(kind, dtype, attributes, odd):
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        variable = file.createVariable("v", dtype, [file.createDimension(name, 2) for name in "ab"])
        variable.setncatts(attributes)
        variable[:] = [[0, 1.5], [40, 3]]
        variable[1, 1] = odd
    assert np.array_equal(sb.read("x.nc").array, [[0, 1.5], [40, np.nan]], equal_nan=True)


def test_hdf5_with_a_fill_value_and_a_scale_on_one_axis():
    with h5py.File("x.h5", "w") as file:
        array, file["time"] = file.create_dataset("v", (2, 2), "i4", fillvalue=-9999), [5, 6]
        file["time"].make_scale()
        array.dims[0].attach_scale(file["time"])
        array[0] = [0, 2**30 + 1]
    assert np.array_equal(sb.read("x.h5").array, [[0, 2**30 + 1], [np.nan] * 2], equal_nan=True)


def test_nan_in_a_sparse_matlab_matrix_is_a_missing_cell():
    scipy.io.savemat("x.mat", {"x": scipy.sparse.csc_array([[0, np.nan], [2.0, 0]])})
    x = sb.read("x.mat")
    assert x.values.tolist() == [2] and x.missing_cells.tolist() == [[0], [1]]
