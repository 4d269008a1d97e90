"""What NetCDF, HDF5 and Zarr share: named arrays with coordinates, of which each proc reads its own slabs."""

import math
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.choice import chosen
from shmbridge.formats.arrays.labelled import label_texts, mode_names
from shmbridge.formats.reader import InputFile
from shmbridge.limits import require_room
from shmbridge.on_demand import library
from shmbridge.tensor import Box, DenseTensor, Labels, Shape, Stored
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.dense import PIECE_CELLS
from shmbridge.tensor.labels.labels import printable

LABEL_BYTES = 200  # that one label takes while it is made: two Python strings, and their places in lists


@dataclass
class Array:
    """One array of an open file. Nothing of its contents has been read."""

    stored: Any  # the library's object, which gives the stored numbers when it is sliced
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None
    dimensions: tuple[str, ...]  # their names or paths; empty if it has none
    attributes: Mapping[str, Any]
    unwritten: Any = None  # the number in the cells that were never written, if it marks them as missing

    def raw(self, key: Any) -> NDArray[Any]:
        """Read the numbers as they are stored."""
        return np.asarray(self.stored[key])

    def values(self, key: Any) -> NDArray[Any]:
        """Read the unpacked values, with NaN in the missing cells."""
        # Bytes have no number to spare: in an image, 255 is white.
        default = {"_FillValue": self.unwritten} if self.dtype.itemsize > 1 else {}
        return conventions.decoded(self.raw(key), {**default, **self.attributes})


class Format(NamedTuple):
    """How to get at the arrays of one kind of file."""

    name: str
    arrays: Callable[[str], AbstractContextManager[dict[str, Array]]]  # of the file at a path, by their own paths

    @contextmanager
    def opened(self, path: str) -> Iterator[dict[str, Array]]:
        """Give the file's arrays."""
        with self.explaining(), warnings.catch_warnings(action="ignore"), self.arrays(path) as arrays:
            yield arrays

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the library's errors into ours."""
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError) as error:
            raise InputError(f"it cannot be read as {self.name}: {printable(str(error))}") from None


@dataclass(frozen=True)
class Variable(Stored):
    """An array in a file that is closed."""

    format: Format
    name: str
    chunks: Shape

    def read(self, box: Box) -> NDArray[Any]:
        with self.format.opened(self.path) as arrays:
            return arrays[self.name].values(box.slices())

    def pieces(self, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Keep the file open throughout, and read whole chunks, so that none is decompressed twice."""
        if box.cells:
            with self.format.opened(self.path) as arrays:
                for piece in _in_whole_chunks(box, self.chunks):
                    require_room(piece.cells * self.dtype.itemsize, f"a chunk of {format_shape(piece.lengths)} cells")
                    yield piece, arrays[self.name].values(piece.slices())


def _in_whole_chunks(box: Box, chunks: Shape, mode: int = 0) -> Iterator[Box]:
    """Cut `box` between chunks, along `mode` and then the later ones, until its pieces are small or single chunks."""
    if box.cells <= PIECE_CELLS or mode == len(chunks):
        yield box
        return
    start, stop = box[mode]
    layer_cells = box.cells // box.lengths[mode] * chunks[mode]
    step = chunks[mode] * max(PIECE_CELLS // layer_cells, 1)
    for first in range(start - start % step, stop, step):
        yield from _in_whole_chunks(box.narrowed(mode, max(first, start), min(first + step, stop)), chunks, mode + 1)


def read_variable(format: Format, file: InputFile) -> DenseTensor:
    """Return the file's tensor with its labels. Its cells stay in the file."""
    path = os.path.abspath(file.path)
    with format.opened(path) as arrays:
        name = chosen(arrays, file.source.variable, _auxiliary(arrays))
        array = arrays[name]
        shape = checked_shape(array.shape)
        dtype = array.values((slice(0),) * len(shape)).dtype
        names = mode_names([posixpath.basename(each) for each in array.dimensions] or ["dim_"] * len(shape))
        file.require_room(Labels(shape, dict.fromkeys(names)), dtype)
        texts = [_labels(arrays, name, mode) for mode in range(len(array.dimensions))] or [None] * len(shape)
    stored = Variable(path, shape, dtype, "C", format, name, array.chunks or (1,) * len(shape))
    return DenseTensor(stored, Labels(shape, dict(zip(names, texts, strict=True))), nan_is_missing=True)


def _auxiliary(arrays: Mapping[str, Array]) -> set[str]:
    """Return the paths of the coordinates, and of the arrays that describe another."""
    found = set[str | None]()
    for path, array in arrays.items():
        found |= {_nearest(arrays, path, dimension) for dimension in array.dimensions}
        references = " ".join(str(array.attributes.get(name, "")) for name in conventions.REFERENCES)
        found |= {_nearest(arrays, path, name) for name in references.split()} - {path}
    return {path for path in found if path}


def _nearest(arrays: Mapping[str, Array], path: str, name: str) -> str | None:
    """Return the path of the array that `name` means to the one at `path`: in its group, or in one above."""
    places = (str(group / name).lstrip("/") for group in PurePosixPath(path).parents)
    return next((place for place in places if place in arrays), None)


def _labels(arrays: Mapping[str, Array], path: str, mode: int) -> list[str] | None:
    """Return the texts of one mode's coordinate, if it has one."""
    length = arrays[path].shape[mode]
    name = _nearest(arrays, path, arrays[path].dimensions[mode])
    if name is None:
        return None
    coordinate = arrays[name]
    is_characters = coordinate.dtype == "S1" and len(coordinate.shape) == 2  # classic NetCDF's only form of text
    if (coordinate.shape[:1] if is_characters else coordinate.shape) != (length,):
        return None
    stored_bytes = math.prod(coordinate.shape) * coordinate.dtype.itemsize
    require_room(stored_bytes + length * LABEL_BYTES, f"the coordinate {name!r:.80}, with {length:,} labels,")
    return label_texts(_decoded_coordinate(coordinate))


def _decoded_coordinate(coordinate: Array) -> NDArray[Any]:
    """Read a coordinate as numbers, times or texts. Times that no calendar can read stay numbers."""
    xarray = library("xarray")
    raw = coordinate.raw(...)
    dataset = xarray.Dataset({"x": (range(raw.ndim), raw, coordinate.attributes)})
    try:
        return np.asarray(xarray.decode_cf(dataset, decode_coords=False, decode_timedelta=False)["x"])
    except (ValueError, OverflowError):
        return np.asarray(xarray.decode_cf(dataset, decode_coords=False, decode_times=False)["x"])
