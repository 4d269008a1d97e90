"""Read Zarr stores of versions 2 and 3, with the names and fill values that xarray keeps in them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from numpy.typing import NDArray

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.variables import Format, OpenArray, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import library

log = logging.getLogger(__name__)

_METADATA_FILES = "zarr.json", ".zgroup", ".zarray"  # A folder with any of these is a Zarr store.


class _ArrayWithDoubtfulZeros(OpenArray):
    """This array's zeros are data to Zarr, and missing cells to xarray. It reads them as data, with a warning."""

    def values(self, key: Any) -> NDArray[Any]:
        values = super().values(key)
        if not values.all():
            _warn_of_zeros(str(self.stored.store_path).removeprefix("file://"))
        return values


@cache  # An array is read in many pieces, and one warning is enough.
def _warn_of_zeros(path: str) -> None:
    log.warning(
        "the zeros of %s are read as data, since its fill_value of 0 is Zarr 2's default, though xarray reads them as "
        "NaN; if they are missing, give the array the attribute missing_value=0 and call zarr.consolidate_metadata",
        path,
        extra={"every_proc": True},  # The zeros may all lie in the slab of a proc that is otherwise silent.
    )


@contextmanager
def _open_arrays(path: str) -> Iterator[dict[str, OpenArray]]:
    """Yield the arrays of all groups in a store, by their paths. A store that is one array calls it "array"."""
    zarr = library("zarr")
    top = zarr.open(path, mode="r")
    members = [("array", top)] if isinstance(top, zarr.Array) else top.members(max_depth=None)
    yield {name: _wrap(member) for name, member in sorted(members) if isinstance(member, zarr.Array)}


def _wrap(stored: Any) -> OpenArray:
    """Describe one of zarr's arrays as an OpenArray, with any fill value of xarray's as the attribute _FillValue."""
    attributes = {name: value for name, value in stored.attrs.items() if name in conventions.ATTRIBUTES}
    array_type = OpenArray
    if stored.metadata.zarr_format == 2:
        dimensions = stored.attrs.get("_ARRAY_DIMENSIONS", ())
        # To Zarr, fill_value is only the value of the chunks that are not stored. But xarray keeps _FillValue there,
        # and an array that has names for its dimensions follows xarray's conventions.
        if dimensions and stored.dtype.kind in "iuf" and stored.fill_value is not None:
            is_packed = any(name in attributes for name in conventions.SCALING)
            # Zero is also Zarr's default, so it counts only in packed arrays, which often set it aside for this.
            if stored.fill_value != 0 or is_packed:
                attributes["_FillValue"] = stored.fill_value
            else:
                array_type = _ArrayWithDoubtfulZeros
    else:
        dimensions = stored.metadata.dimension_names or ()
        # In version 3, xarray keeps _FillValue as an attribute, and encodes a float as text.
        if stored.dtype.kind == "f" and isinstance(attributes.get("_FillValue"), str):
            coder = library("xarray.backends.zarr").FillValueCoder
            attributes["_FillValue"] = coder.decode(attributes["_FillValue"], stored.dtype)
    are_all_named = len(dimensions) == stored.ndim and all(dimensions)
    names = tuple(dimensions) if are_all_named else ()
    return array_type(stored, stored.shape, stored.dtype, stored.chunks, names, attributes)


def _is_zarr(file: InputFile) -> bool:
    return any(os.path.isfile(os.path.join(file.path, name)) for name in _METADATA_FILES)


FORMAT = Format("Zarr", _open_arrays)
ZARR = FileReader(_is_zarr, partial(read_variable, FORMAT), takes=("variable",))
