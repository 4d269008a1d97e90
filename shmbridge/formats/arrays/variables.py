"""Files of named arrays, from which each proc reads its own slabs: NetCDF, HDF5 and Zarr."""

import mmap
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.fill_values import decoded
from shmbridge.formats.arrays.labelled import labels_of
from shmbridge.formats.libraries import OnDemand, library
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import Box, DenseTensor, Labels, Stored
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import PIECE_CELLS
from shmbridge.tensor.labels.labels import find_name

xarray = OnDemand("xarray")

_ZARR_MARKS = "zarr.json", ".zgroup", ".zarray"
_LIBRARIES = {"netcdf4": ["netCDF4"], "h5netcdf": ["h5py", "h5netcdf"], "zarr": ["zarr"]}  # by xarray's engine


def chosen(arrays: Mapping[str, Any], wanted: str | None) -> str:
    """The name of the one that is `wanted`, or else of the only one that could be a tensor."""
    real = {name: array.shape for name, array in arrays.items() if array.dtype.kind in "biuf" and array.shape}
    if not real:
        raise InputError(f"it holds no array of real numbers, only {list(arrays)!r:.200}")
    if wanted is not None:
        return list(real)[find_name(wanted.removeprefix("/"), real, "variable")]
    likely = [name for name, shape in real.items() if sum(length > 1 for length in shape) > 1] or list(real)
    if len(likely) > 1:
        listed = ", ".join(f"{name} ({format_shape(real[name])})" for name in likely)
        raise InputError(f"it holds several arrays, so pick one with `variable`: {listed:.600}")
    return likely[0]


@contextmanager
def _arrays(path: str, engine: str) -> Iterator[dict[str, Any]]:
    """By their paths, and as they are stored. None has been read yet."""
    for name in "xarray", *_LIBRARIES[engine]:
        library(name)
    with ExitStack() as held, warnings.catch_warnings(action="ignore"):
        try:
            bare = _bare(path, engine, held)
            yield _in_groups(path, engine, held) if all(map(_suits_xarray, bare.values())) else bare
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{_LIBRARIES[engine][-1]} cannot read it: {error}") from None


def _in_groups(path: str, engine: str, held: ExitStack) -> dict[str, Any]:
    more = {"phony_dims": "sort"} if engine == "h5netcdf" else {}
    decoding = dict.fromkeys(["mask_and_scale", "decode_times", "decode_timedelta", "cache"], False) | {
        "decode_coords": "all"
    }
    groups = {
        name: held.enter_context(g) for name, g in xarray.open_groups(path, engine=engine, **decoding, **more).items()
    }
    root = groups["/"].coords
    return {
        f"{place}/{name}".lstrip("/"): array.assign_coords(
            {k: root[k] for k in array.dims if k in root and k not in array.coords and root[k].size == array.sizes[k]}
        )
        for place, group in groups.items()
        for name, array in group.data_vars.items()
    }


def _bare(path: str, engine: str, held: ExitStack) -> dict[str, Any]:
    """The arrays as the format's own library has them, with no labels."""
    if engine == "zarr":
        zarr = library("zarr")
        found = [("array", top)] if isinstance(top := zarr.open(path, mode="r"), zarr.Array) else top.members(None)
        return {name: each for name, each in found if isinstance(each, zarr.Array)}
    if engine == "h5netcdf":
        h5py, names = library("h5py"), list[str]()
        (file := held.enter_context(h5py.File(path, "r"))).visit(names.append)
        return {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
    return {}


def _suits_xarray(array: Any) -> bool:
    """In Zarr it needs a group, and names for all dimensions. In HDF5, an array has scales on all axes or on none."""
    if not hasattr(array, "metadata"):
        return array.is_scale or len({len(scales) > 0 for scales in array.dims}) < 2
    is_named = "_ARRAY_DIMENSIONS" in array.attrs or getattr(array.metadata, "dimension_names", None)
    return bool(array.path and (is_named or not array.shape))


def _unwritten(path: str, engine: str, name: str, dtype: np.dtype[Any]) -> Any:
    """What the file holds where nothing was written. Zero is a value like any other, and so is every byte."""
    if dtype.itemsize == 1:
        return None
    if engine == "netcdf4":
        return library("netCDF4").default_fillvals.get(dtype.str[1:])
    with ExitStack() as held:
        array = _bare(path, engine, held).get(name)
        return getattr(array, "fill_value" if engine == "zarr" else "fillvalue", None) or None


@dataclass(frozen=True)
class Variable(Stored):
    engine: str
    name: str
    depth: int  # of the file's chunks, along the first mode
    unwritten: Any

    def _values(self, array: Any, box: Box) -> NDArray[Any]:
        return decoded(np.asarray(array[box.slices()]), array.attrs, self.unwritten)

    def read(self, box: Box) -> NDArray[Any]:
        with _arrays(self.path, self.engine) as arrays:
            return self._values(arrays[self.name], box)

    def pieces(self, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
        """With the file open throughout, and whole layers of chunks at a time, so that none is unpacked twice."""
        if box.cells:
            (start, stop), layer = box[0], box.cells // box.lengths[0] * self.depth
            step = self.depth * max(PIECE_CELLS // layer, 1)
            with _arrays(self.path, self.engine) as arrays:
                for first in range(start - start % step, stop, step):
                    piece = box.narrowed(0, max(first, start), min(first + step, stop))
                    yield piece, self._values(arrays[self.name], piece)


def _read(engine: str, file: InputFile) -> DenseTensor:
    with _arrays(path := os.path.abspath(file.path), engine) as arrays:
        array = arrays[name := chosen(arrays, file.source.variable)]
        is_labelled = isinstance(array, xarray.DataArray)
        chunks = array.encoding.get("chunksizes") or array.encoding.get("chunks") if is_labelled else array.chunks
        unwritten = _unwritten(path, engine, name, array.dtype)
        dtype = decoded(np.zeros(1, array.dtype), array.attrs, unwritten).dtype
        stored = Variable(path, array.shape, dtype, "C", engine, name, chunks[0] if chunks else 1, unwritten)
        labels = labels_of(_with_times(array)) if is_labelled else Labels(array.shape)
    return DenseTensor(stored, labels, nan_is_missing=True)


def _read_classic(file: InputFile) -> DenseTensor:
    """netCDF pads a file that is cut short with zeros, unless it reads it from memory."""
    with open(file.path, "rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as memory:
        try:
            with library("netCDF4").Dataset("memory", memory=memory) as dataset:
                dataset.set_auto_maskandscale(False)
                for variable in (each for each in dataset.variables.values() if each.size):
                    variable[(-1,) * variable.ndim]
        except (OSError, RuntimeError, IndexError):
            raise InputError("this NetCDF file is cut short or damaged") from None
    return _read("netcdf4", file)


def _with_times(array: Any) -> Any:
    """Those that no calendar can read stay numbers."""
    for name in set(array.dims) & set(array.coords):
        with suppress(ValueError, OverflowError, ImportError):
            times = xarray.decode_cf(xarray.Dataset(coords={name: array[name].variable}), decode_timedelta=False)
            array = array.assign_coords({name: times[name].values})
    return array


def _is_zarr(file: InputFile) -> bool:
    return any(os.path.isfile(os.path.join(file.path, mark)) for mark in _ZARR_MARKS)


NETCDF = FileReader(lambda file: file.start[:4] in (b"CDF\1", b"CDF\2", b"CDF\5"), _read_classic, takes=("variable",))
HDF5 = FileReader(lambda file: file.start.startswith(b"\x89HDF"), partial(_read, "h5netcdf"), takes=("variable",))
ZARR = FileReader(_is_zarr, partial(_read, "zarr"), takes=("variable",))
