"""HDF5 files are read with their groups, dimension scales, fill values and filters."""

import tarfile

import h5py
import numpy as np
import pytest
from formats.arrays.samples import IGNORE_LIBRARY_WARNINGS, WHOLE

import shmbridge as sb

pytestmark = IGNORE_LIBRARY_WARNINGS


def test_one_of_several_arrays_is_picked_by_its_path():
    with h5py.File("x.h5", "w") as file:
        file["run/a"] = np.eye(3)
        file["run/b"] = WHOLE.astype(">f4")
        file["note"] = "text"
    with pytest.raises(sb.InputError, match=r"pick one with `variable`: run/a \(3 x 3\), run/b \(6 x 9 x 4\)"):
        sb.read("x.h5")
    assert sb.read("x.h5", variable="/run/b").array == pytest.approx(WHOLE)
    assert sb.read("x.h5", variable="run/a").labels.are_plain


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


def test_hdf5_with_a_fill_value_and_a_scale_on_one_axis():
    with h5py.File("x.h5", "w") as file:
        array = file.create_dataset("v", (2, 2), "i4", fillvalue=-9999)
        file["time"] = [5, 6]
        file["time"].make_scale()
        array.dims[0].attach_scale(file["time"])
        array[0] = [0, 2**30 + 1]
    assert np.array_equal(sb.read("x.h5").array, [[0, 2**30 + 1], [np.nan] * 2], equal_nan=True)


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


def test_a_filter_that_is_not_installed_is_named():
    with h5py.File("x.h5", "w") as file:
        array = file.create_dataset("v", (2, 2), "f8", chunks=(2, 2), compression=300, allow_unknown_filter=True)
        array.id.write_direct_chunk((0, 0), b"packed")
    with pytest.raises(sb.InputError, match="filter 300, which is not installed"):
        sb.read("x.h5")
