"""A small file that declares more than fits in memory is refused at once, and before anything is allocated."""

import io
import json
import re
import struct
import sys
import zipfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import zarr
from helpers import SHMBRIDGE, mpiexec

import shmbridge as sb
from shmbridge import limits
from shmbridge.jobs.read import Source, read_tensor
from shmbridge.solvers.methods.stream.state import records

HUGE = (100_000, 100_000, 100_000)
TALL = (100_000, 300, 300)
LONG = 2_000_000_000
CAP = 4 << 30  # bytes of address space
CAPPED = ["prlimit", f"--as={CAP}", "--cpu=60"]
NO_ROOM = r"needs [\d,.e+]+ GiB of memory"


def netcdf(name, shape=HUGE, kind="NETCDF4"):
    with netCDF4.Dataset(name, "w", format=kind) as file:
        dimensions = [file.createDimension(f"d{mode}", length) for mode, length in enumerate(shape)]
        file.createVariable("v", "f8", dimensions, chunksizes=[min(length, 10) for length in shape])
        file.createVariable("d0", "f8", dimensions[:1], chunksizes=[10])


def classic_netcdf(name):
    with netCDF4.Dataset(name, "w", format="NETCDF3_CLASSIC") as file:
        file.createVariable("v", "f8", [file.createDimension("t", None), file.createDimension("x", 9)])[0] = 1
    replace(name, b"CDF\1\0\0\0\1", b"CDF\1" + struct.pack(">i", LONG))


def hdf5(name, shape=HUGE, dtype="f8"):
    with h5py.File(name, "w", userblock_size=512) as file:
        file.create_dataset("v", shape, dtype, chunks=True)


def matlab_73(name):
    hdf5(name)
    with open(name, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def matlab(name, value, version="5"):
    scipy.io.savemat(name, {"v": value}, format=version)
    replace(name, struct.pack("=2i", 3, 5), struct.pack("=2i", 100_000, 100_000))


def replace(name, old, new):
    data = Path(name).read_bytes()
    assert data.count(old) == 1
    Path(name).write_bytes(data.replace(old, new))


def npy_header(shape, dtype="<f8"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def npz(name, member, header, **others):
    np.savez(name, **others)
    with zipfile.ZipFile(name, "a") as archive:
        archive.writestr(f"{member}.npy", header)


def text(content):
    return lambda name: Path(name).write_text(content)


ONE = np.ones((2, 1))
CELLS = np.full((3, 5), 1.0, object)
TENSORS = {
    "x.nc": (netcdf, NO_ROOM),
    "long.nc": (lambda name: netcdf(name, (LONG, 2)), NO_ROOM),
    "coordinate.nc": (lambda name: netcdf(name, (100_000_000, 1)), f"the coordinate 'd0'.* {NO_ROOM}"),
    "classic.nc": (classic_netcdf, "cut short"),
    "x.h5": (hdf5, NO_ROOM),
    "beyond-the-cap.h5": (lambda name: hdf5(name, (2, 25_000, 25_000)), NO_ROOM),
    "x.zarr": (lambda name: zarr.create_array(name, shape=HUGE, chunks=(9, 9, 9), dtype="f8"), NO_ROOM),
    "beyond-floats.zarr": (
        lambda name: zarr.create_array(name, shape=[2**50] * 30, chunks=[1] * 30, dtype="f8"),
        NO_ROOM,
    ),
    "4.mat": (lambda name: matlab(name, np.ones((3, 5)), "4"), NO_ROOM),
    "5.mat": (lambda name: matlab(name, np.ones((3, 5))), NO_ROOM),
    "cells.mat": (lambda name: matlab(name, CELLS), NO_ROOM),
    "field.mat": (lambda name: matlab(name, {"cells": CELLS}), "more memory than is available"),
    "73.mat": (matlab_73, NO_ROOM),
    "x.npy": (lambda name: Path(name).write_bytes(npy_header(HUGE)), "cut short"),
    "overflow.npy": (lambda name: Path(name).write_bytes(npy_header((2**62, 2**62))), "cut short"),
    "dense.npz": (lambda name: npz(name, "array", npy_header(HUGE)), "cut short"),
    "sparse.npz": (lambda name: npz(name, "coords", npy_header((2, LONG)), shape=[2, 2], values=[1]), "cut short"),
    "labels.npz": (lambda name: npz(name, "labels_0", npy_header((LONG,), "<U0"), array=ONE), "cut short"),
    "empty-rows.npz": (lambda name: np.savez(name, array=ONE, labels_0=np.empty((LONG, 0), "U1")), NO_ROOM),
    "chunk.zarr": (lambda name: zarr.create_array(name, shape=TALL, chunks=TALL, dtype="f8"), NO_ROOM),
    "x.txt": (text("tensor\n3\n100000 100000 100000\n1\n"), "but the file holds 1"),
    "x.mtx": (text("%%MatrixMarket matrix array real symmetric\n900000 900000\n1\n"), "but the file holds 1"),
}
MODELS = {
    "cp.npz": (lambda name: npz(name, "factor_1", npy_header((LONG, 1)), weights=[1], factor_0=ONE), "cut short"),
    "tucker.npz": (lambda name: npz(name, "core", npy_header(HUGE), factor_0=ONE), "cut short"),
    "ktensor.txt": (text(f"ktensor\n1\n{LONG}\n1\n1\nmatrix\n2\n{LONG} 1\n1\n"), "not a whole"),
}
# One process tries every file, since starting it takes longer than all the refusals.
TRY_ALL = """
import json, sys, time
import shmbridge as sb
from helpers import in_process

def through_commands(*commands):
    return [lambda name, words=words: in_process(*words.format(name).split()) for words in commands]

sb.write(sb.Model([1], [[[1], [2]], [[3], [4]]]), "model.npz")
sb.write(sb.DenseTensor([[1, 2], [3, 4]]), "small.npy")
for_both = "info {}", "convert {} out.npz", "run {} --rank 1"
for_tensors = sb.read, *through_commands(*for_both, "show model.npz --worst {}")
for_models = sb.load_model, *through_commands(*for_both, "show {}", "run small.npy --init {}")
outcomes = {}
for names, ways in zip(json.loads(sys.argv[1]), (for_tensors, for_models)):
    for name in names:
        for way in ways:
            began = time.process_time()
            try:
                way(name)
                message = "accepted"
            except Exception as error:
                message = f"{type(error).__name__}: {error}"
            outcomes.setdefault(name, []).append((message, time.process_time() - began))
with open("outcomes.json", "w") as file:
    json.dump(outcomes, file)
"""


def test_every_way_to_read_refuses_them(processes):
    files = TENSORS | MODELS
    for name, (write, _) in files.items():
        write(name)
    processes.run(*CAPPED, sys.executable, "-c", TRY_ALL, json.dumps([list(TENSORS), list(MODELS)]))
    outcomes = json.loads(Path("outcomes.json").read_text())
    assert list(outcomes) == list(files)
    for name, (_, expected) in files.items():
        for message, seconds in outcomes[name]:
            assert re.match(f"InputError: {name}: .*{expected}", message), message
            assert seconds < 10, name


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("x.nc", []),
        ("x.h5", ["--stream", 0]),
        ("long.nc", ["--stream", "d0"]),
        ("chunk.zarr", ["--stream", 0]),
        ("dense.npz", []),
    ],
)
def test_a_run_on_several_procs_refuses_them(processes, name, more):
    write, expected = TENSORS[name]
    write(name)
    process = processes.run(*CAPPED, *SHMBRIDGE, "run", name, "-n", 2, "--rank", 1, *more, status=2)
    assert re.search(expected, process.stderr)


def test_a_streams_model_that_declares_a_huge_mode_is_refused():
    x = np.random.default_rng(0).random((4, 3, 2))
    model = sb.decompose(x, 1, stream=0)
    state = records.decoded(model.stream_state)
    state[0]["growth"][0][0] = 10**14
    model.stream_state = records.encoded(state)
    sb.save_model(model, "model.npz")
    with pytest.raises(sb.InputError, match=f"a mode of length 100,000,000,000,000 {NO_ROOM}"):
        sb.decompose(x, stream=0, init="model.npz")


def test_bytes_that_would_not_fit_as_floats_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 50 << 20)
    with pytest.raises(sb.InputError, match=f"tensor of float64 {NO_ROOM}"):
        sb.decompose(np.ones((4000, 4000), np.uint8), 1)


def test_a_stream_needs_room_for_one_step_only(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 50 << 20)
    zarr.ones((1000, 100, 100), chunks=(1, 100, 100), store="x.zarr")
    assert read_tensor(Source("x.zarr", in_place=True, stream=0)).stored
    with pytest.raises(sb.InputError, match=NO_ROOM):
        read_tensor(Source("x.zarr", in_place=True))


def test_the_memory_of_several_hosts_adds_up(processes):
    zarr.ones((1000, 100, 100), chunks=(1, 100, 100), store="x.zarr")
    script = """
import os, types
import pytest, shmbridge as sb
from mpi4py import MPI
from shmbridge import limits
from shmbridge.jobs import read

limits.available_memory = read.available_memory = lambda: 50 << 20
with pytest.raises(sb.InputError, match="GiB of memory"):
    sb.read("x.zarr", comm=MPI.COMM_WORLD)
read.os = types.SimpleNamespace(path=os.path, uname=lambda: types.SimpleNamespace(nodename=MPI.COMM_WORLD.rank))
assert sb.read("x.zarr", comm=MPI.COMM_WORLD).stored
"""
    processes.run(*mpiexec(2), sys.executable, "-c", script)
