"""In any file of named arrays, the tensor is chosen, labelled from its coordinates, and read in pieces."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
import xarray
from formats.arrays.samples import ARRAY, HOLED, IGNORE_LIBRARY_WARNINGS, WHOLE, WRITERS
from helpers import SHMBRIDGE, relative_error

import shmbridge as sb
from shmbridge.formats.arrays import variables
from shmbridge.jobs.read import Source, read_tensor
from shmbridge.tensor import Box

pytestmark = IGNORE_LIBRARY_WARNINGS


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


@pytest.mark.parametrize("name", WRITERS)
def test_truth_values_as_labels(name):
    WRITERS[name](xarray.DataArray(np.eye(2), {"wet": [True, False]}, ["wet", "x"], "v"), name)
    assert sb.read(name).labels["wet"] == ("True", "False")


def test_long_integers_as_labels_keep_their_digits():
    xarray.DataArray(np.eye(2), {"id": [2**60, 2**60 + 1]}, ["id", "x"], "v").to_netcdf("x.nc")
    assert sb.read("x.nc").labels["id"] == (str(2**60), str(2**60 + 1))


def test_times_that_no_calendar_can_read_stay_numbers():
    times = "t", [1.0, 2.5], {"units": "months since the flood"}
    xarray.DataArray(np.eye(2), {"t": times}, ["t", "u"], "v").to_netcdf("t.nc")
    assert sb.read("t.nc").labels["t"] == ("1", "2.5")


def test_a_group_takes_its_coordinates_from_above():
    xarray.Dataset(coords={"t": [10, 20]}).to_netcdf("x.nc")
    xarray.Dataset({"v": (["t", "x"], np.eye(2))}).to_netcdf("x.nc", mode="a", group="run/first")
    assert sb.read("x.nc").labels.by_name() == {"t": ("10", "20"), "x": None}


def test_procs_read_their_own_slabs(processes):
    ARRAY.to_netcdf("x.nc", encoding={"heat": {"chunksizes": (4, 2, 4), "zlib": True}})
    processes.run(*SHMBRIDGE, "run", "x.nc", "-n", 2, "--rank", 2, "-o", "m.npz")
    model = sb.load_model("m.npz")
    assert relative_error(WHOLE, model[...]) < 1e-4
    assert model.labels.names == ARRAY.dims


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


@pytest.mark.parametrize("name", ["classic.nc", "x.nc", "x.mat"])
def test_a_file_that_is_cut_short_is_refused(name):
    if name in WRITERS:
        WRITERS[name](ARRAY.drop_vars(ARRAY.coords), name)
    else:
        scipy.io.savemat(name, {"X": WHOLE})
    Path(name).write_bytes(Path(name).read_bytes()[:-800])
    with pytest.raises(sb.InputError, match=name):
        sb.read(name)
