"""NetCDF files are read whatever their compression or their source, and only if they are complete."""

import os
import sys
import threading
from pathlib import Path

import netCDF4
import numpy as np
import pytest
from formats.arrays.samples import ARRAY, HOLED, IGNORE_LIBRARY_WARNINGS
from helpers import SHMBRIDGE

import shmbridge as sb

pytestmark = IGNORE_LIBRARY_WARNINGS


def test_a_missing_library_is_named(monkeypatch):
    ARRAY.to_netcdf("x.nc")
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    with pytest.raises(sb.InputError, match=r"package netCDF4 .* shmbridge\[arrays\]"):
        sb.read("x.nc")


def test_zstandard_needs_no_earlier_import(processes):
    with netCDF4.Dataset("x.nc", "w") as file:
        dimensions = [file.createDimension(name, 100) for name in "ab"]
        file.createVariable("v", "f4", dimensions, compression="zstd")[:] = 2
    processes.run("env", "-u", "HDF5_PLUGIN_PATH", *SHMBRIDGE, "convert", "x.nc", "x.npy")
    assert np.load("x.npy").sum() == 20_000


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


def test_netcdf_comes_through_a_pipe():
    ARRAY.to_netcdf("x.nc")
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[Path("x.nc").read_bytes()]).start()
    np.testing.assert_array_equal(sb.read("pipe").array, HOLED)
