"""Zarr stores, which zarr reads and xarray decodes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.variables import Array, Format, read_variable
from shmbridge.formats.libraries import library
from shmbridge.formats.reader import FileReader, InputFile

_METADATA_FILES = "zarr.json", ".zgroup", ".zarray"


@contextmanager
def _arrays(path: str) -> Iterator[dict[str, Array]]:
    zarr = library("zarr")
    top = zarr.open(path, mode="r")
    members = [("array", top)] if isinstance(top, zarr.Array) else top.members(max_depth=None)
    yield {name: _array(member) for name, member in sorted(members) if isinstance(member, zarr.Array)}


def _array(stored: Any) -> Array:
    attributes = {name: value for name, value in stored.attrs.items() if name in conventions.ATTRIBUTES}
    if stored.metadata.zarr_format == 2:
        dimensions = stored.attrs.get("_ARRAY_DIMENSIONS", ())
        if dimensions and _is_xarrays_fill_value(stored):
            attributes["_FillValue"] = stored.fill_value
    else:
        dimensions = stored.metadata.dimension_names or ()
        if stored.dtype.kind == "f" and isinstance(attributes.get("_FillValue"), str):
            coder = library("xarray.backends.zarr").FillValueCoder
            attributes["_FillValue"] = coder.decode(attributes["_FillValue"], stored.dtype)
    is_named = len(dimensions) == stored.ndim and all(dimensions)
    return Array(stored, stored.shape, stored.dtype, stored.chunks, tuple(dimensions) if is_named else (), attributes)


def _is_xarrays_fill_value(stored: Any) -> bool:
    """Tell whether a Zarr 2 array's `fill_value` marks missing cells.

    To Zarr it is only the value of the chunks that are not stored, and zero by default. But in this version, xarray
    keeps ``_FillValue`` there. Packed arrays often have zero as that.
    """
    if stored.dtype.kind not in "iuf" or stored.fill_value is None:
        return False
    return bool(stored.fill_value != 0 or "scale_factor" in stored.attrs)


def _is_zarr(file: InputFile) -> bool:
    return any(os.path.isfile(os.path.join(file.path, name)) for name in _METADATA_FILES)


ZARR = FileReader(_is_zarr, partial(read_variable, Format("Zarr", _arrays)), takes=("variable",))
