"""Zarr stores, which zarr reads."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from numpy.typing import NDArray

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.variables import Array, Format, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import library

log = logging.getLogger(__name__)

_METADATA_FILES = "zarr.json", ".zgroup", ".zarray"


class _ArrayWithDoubtfulZeros(Array):
    """An array whose zeros are data to Zarr, and missing cells to xarray."""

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
        extra={"every_proc": True},  # They may all lie in one proc's slab.
    )


@contextmanager
def _arrays(path: str) -> Iterator[dict[str, Array]]:
    zarr = library("zarr")
    top = zarr.open(path, mode="r")
    members = [("array", top)] if isinstance(top, zarr.Array) else top.members(max_depth=None)
    yield {name: _array(member) for name, member in sorted(members) if isinstance(member, zarr.Array)}


def _array(stored: Any) -> Array:
    attributes = {name: value for name, value in stored.attrs.items() if name in conventions.ATTRIBUTES}
    array_type = Array
    if stored.metadata.zarr_format == 2:
        dimensions = stored.attrs.get("_ARRAY_DIMENSIONS", ())
        # To Zarr, fill_value is only the value of the chunks that are not stored. But xarray keeps _FillValue there.
        if dimensions and stored.dtype.kind in "iuf" and stored.fill_value is not None:
            is_packed = any(name in attributes for name in conventions.SCALING)
            if stored.fill_value != 0 or is_packed:  # Packed arrays often set zero aside for it.
                attributes["_FillValue"] = stored.fill_value
            else:
                array_type = _ArrayWithDoubtfulZeros
    else:
        dimensions = stored.metadata.dimension_names or ()
        if stored.dtype.kind == "f" and isinstance(attributes.get("_FillValue"), str):
            coder = library("xarray.backends.zarr").FillValueCoder
            attributes["_FillValue"] = coder.decode(attributes["_FillValue"], stored.dtype)
    is_named = len(dimensions) == stored.ndim and all(dimensions)
    names = tuple(dimensions) if is_named else ()
    return array_type(stored, stored.shape, stored.dtype, stored.chunks, names, attributes)


def _is_zarr(file: InputFile) -> bool:
    return any(os.path.isfile(os.path.join(file.path, name)) for name in _METADATA_FILES)


ZARR = FileReader(_is_zarr, partial(read_variable, Format("Zarr", _arrays)), takes=("variable",))
