"""Read a tensor from a file of named arrays. This is what the readers of NetCDF, HDF5 and Zarr have in common.

Each of those gives a `Format`, which lists a file's arrays. This module chooses the tensor among them, and labels its
modes from their *coordinates*, which are the arrays that are named after its dimensions. The tensor's cells stay in
the file, so that each proc can read its own boxes.
"""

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
from shmbridge.formats.arrays.choice import choose_array
from shmbridge.formats.arrays.labelled import label_texts, mode_names
from shmbridge.formats.reader import InputFile
from shmbridge.limits import require_room
from shmbridge.on_demand import library
from shmbridge.tensor import Box, DenseTensor, Labels, Shape, Stored
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.dense import PIECE_CELLS
from shmbridge.tensor.labels.labels import default_names, printable

_BYTES_PER_LABEL = 200  # the memory that a label takes while it is made: two Python strings, and their places in lists


@dataclass
class OpenArray:
    """An OpenArray describes one array of a file that is open. Its cells are read only on request."""

    stored: Any  # the library's object, which gives the stored numbers when it is sliced
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None  # the shape of the blocks in which the file stores and compresses it, if any
    dimensions: tuple[str, ...]  # the name or path of each mode's dimension; empty if the modes have no names
    attributes: Mapping[str, Any]
    default_fill: Any = None  # the number that cells hold until they are written, if it marks them as missing

    def raw(self, key: Any) -> NDArray[Any]:
        """Read the cells that the index `key` selects, as they are stored."""
        return np.asarray(self.stored[key])

    def values(self, key: Any) -> NDArray[Any]:
        """Read the cells that the index `key` selects, unpacked, and with NaN for those that are missing."""
        # Bytes have no number to spare for a default fill value: in an image, 255 is white.
        default = {"_FillValue": self.default_fill} if self.dtype.itemsize > 1 else {}
        return conventions.decoded(self.raw(key), {**default, **self.attributes})


class Format(NamedTuple):
    """A Format says how to get at the arrays in one kind of file."""

    name: str  # for messages
    # This opens the file at a path, and gives its arrays by their paths inside the file.
    open_arrays: Callable[[str], AbstractContextManager[dict[str, OpenArray]]]

    @contextmanager
    def opened(self, path: str) -> Iterator[dict[str, OpenArray]]:
        """Yield the file's arrays. Meanwhile, silence the library's warnings, and turn its errors into InputError."""
        with self.translating_errors(), warnings.catch_warnings(action="ignore"), self.open_arrays(path) as arrays:
            yield arrays

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the library's errors into InputError."""
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError) as error:
            raise InputError(f"it cannot be read as {self.name}: {printable(str(error))}") from None


@dataclass(frozen=True)
class StoredVariable(Stored):
    """A StoredVariable refers to the array `name` in a file, which it opens anew for each read."""

    format: Format
    name: str
    chunks: Shape

    def read(self, box: Box) -> NDArray[Any]:
        with self.format.opened(self.path) as arrays:
            return arrays[self.name].values(box.slices())

    def pieces(self, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Yield small boxes that make up `box`, each with its values.

        The file stays open throughout, and no chunk is split between pieces, so that none is decompressed twice.
        """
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
    # A layer is a slab of the box that is one chunk thick in this mode. Each slab gets as many as fit in a piece.
    layer_cells = box.cells // box.lengths[mode] * chunks[mode]
    thickness = chunks[mode] * max(PIECE_CELLS // layer_cells, 1)
    # Cuts lie at multiples of the thickness from the array's start, and not the box's, as the chunks' edges do.
    for cut in range(start - start % thickness, stop, thickness):
        slab = box.with_range(mode, max(cut, start), min(cut + thickness, stop))
        yield from _in_whole_chunks(slab, chunks, mode + 1)


def read_variable(format: Format, file: InputFile) -> DenseTensor:
    """Return the file's tensor with its labels. Its cells stay in the file."""
    path = os.path.abspath(file.path)
    with format.opened(path) as arrays:
        name = choose_array(arrays, file.source.variable, _auxiliary_arrays(arrays))
        array = arrays[name]
        shape = checked_shape(array.shape)
        order = len(shape)
        no_cells = (slice(0),) * order
        dtype = array.values(no_cells).dtype  # Unpacking may change the type.
        if array.dimensions:
            names = mode_names([posixpath.basename(dimension) for dimension in array.dimensions])
        else:
            names = default_names(order)
        file.require_room(Labels(shape, dict.fromkeys(names)), dtype)
        texts = [_mode_labels(arrays, name, mode) for mode in range(order)]
    chunks = array.chunks or (1,) * order  # An array without chunks can be cut anywhere.
    stored = StoredVariable(path, shape, dtype, "C", format, name, chunks)
    return DenseTensor(stored, Labels(shape, dict(zip(names, texts, strict=True))), nan_is_missing=True)


def _auxiliary_arrays(arrays: Mapping[str, OpenArray]) -> set[str]:
    """Return the paths of the coordinates, and of the arrays that another one's attributes refer to."""
    found = set[str | None]()
    for path, array in arrays.items():
        found |= {_resolve(arrays, path, dimension) for dimension in array.dimensions}
        references = " ".join(str(array.attributes.get(name, "")) for name in conventions.REFERENCES)
        found |= {_resolve(arrays, path, name) for name in references.split()} - {path}
    return {path for path in found if path}


def _resolve(arrays: Mapping[str, OpenArray], path: str, name: str) -> str | None:
    """Return the path of the array that the one at `path` means by `name`, or None if there is no such array.

    The name is sought in the same group first, and then in each group above it.
    """
    for group in PurePosixPath(path).parents:
        candidate = str(group / name).lstrip("/")
        if candidate in arrays:
            return candidate
    return None


def _mode_labels(arrays: Mapping[str, OpenArray], path: str, mode: int) -> list[str] | None:
    """Return the labels for one mode of the array at `path`, or None if no coordinate of the right length has them."""
    array = arrays[path]
    if not array.dimensions:
        return None
    length = array.shape[mode]
    name = _resolve(arrays, path, array.dimensions[mode])
    if name is None:
        return None
    coordinate = arrays[name]
    # Classic NetCDF can store texts only as a matrix of characters, with one text in each row.
    is_characters = coordinate.dtype == "S1" and len(coordinate.shape) == 2
    labels_shape = coordinate.shape[:1] if is_characters else coordinate.shape
    if labels_shape != (length,):
        return None
    stored_bytes = math.prod(coordinate.shape) * coordinate.dtype.itemsize
    require_room(stored_bytes + length * _BYTES_PER_LABEL, f"the coordinate {name!r:.80}, with {length:,} labels,")
    return label_texts(_decoded_coordinate(coordinate))


def _decoded_coordinate(coordinate: OpenArray) -> NDArray[Any]:
    """Read a coordinate as numbers, times or texts. Times that no calendar can read stay numbers."""
    xarray = library("xarray")
    raw = coordinate.raw(...)
    dataset = xarray.Dataset({"x": (range(raw.ndim), raw, coordinate.attributes)})
    try:
        return np.asarray(xarray.decode_cf(dataset, decode_coords=False, decode_timedelta=False)["x"])
    except (ValueError, OverflowError):
        return np.asarray(xarray.decode_cf(dataset, decode_coords=False, decode_times=False)["x"])
