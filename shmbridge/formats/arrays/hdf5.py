"""HDF5 files, which h5py reads. Those that the NetCDF library wrote go back to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays import conventions, netcdf
from shmbridge.formats.arrays.variables import Array, Format, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import OnDemand
from shmbridge.tensor import DenseTensor

h5py = OnDemand("h5py")

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"  # how its NAME begins


class _Hdf5Array(Array):
    def raw(self, key: Any) -> NDArray[Any]:
        try:
            return super().raw(key)
        except OSError:
            self._require_filters()
            raise

    def _require_filters(self) -> None:
        """Name a filter that is not installed. HDF5 says only that it cannot open some folder."""
        properties = self.stored.id.get_create_plist()
        for number in range(properties.get_nfilters()):
            code, *_ = properties.get_filter(number)
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"it is compressed by HDF5's filter {code}, which is not installed; "
                    "set HDF5_PLUGIN_PATH to a folder that has it, such as that of the package hdf5plugin"
                )


@contextmanager
def _arrays(path: str) -> Iterator[dict[str, Array]]:
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit_links(names.append)
        members = {name: file.get(name) for name in names}  # None for a link that dangles
        yield {name: _array(member) for name, member in members.items() if _holds_data(member)}


def _holds_data(member: Any) -> bool:
    return isinstance(member, h5py.Dataset) and _BARE_DIMENSION not in str(member.attrs.get("NAME"))


def _array(dataset: Any) -> Array:
    attributes = {name: _plain(dataset.attrs[name]) for name in conventions.ATTRIBUTES if name in dataset.attrs}
    # Zero is the default fill value, and it is a value like any other.
    unwritten = dataset.fillvalue if dataset.dtype.kind in "iuf" and dataset.fillvalue else None
    shape = dataset.shape or ()
    has_scales = shape and all(len(scales) for scales in dataset.dims)
    dimensions = tuple(scales[0].name for scales in dataset.dims) if has_scales else ()
    if dataset.is_scale and len(shape) == 1:
        dimensions = (dataset.name,)
    return _Hdf5Array(dataset, shape, dataset.dtype, dataset.chunks, dimensions, attributes, unwritten)


def _plain(attribute: Any) -> Any:
    """Return an attribute with any text as a string. h5py gives text of a fixed length as bytes."""
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute


FORMAT = Format("HDF5", _arrays)


def _read(file: InputFile) -> DenseTensor:
    with FORMAT.explaining(), h5py.File(os.fspath(file.path), "r") as opened:
        writer = str(opened.attrs.get("_NCProperties", ""))
    # Each library has filters that the other lacks. h5netcdf writes through h5py.
    is_netcdf = bool(writer) and "h5netcdf" not in writer
    return read_variable(netcdf.FORMAT if is_netcdf else FORMAT, file)


def _is_hdf5(file: InputFile) -> bool:
    """Look for the signature at the start, and after a user block, whose size is a power of two from 512."""
    if file.start.startswith(_SIGNATURE):
        return True
    if not os.path.isfile(file.path):
        return False
    with open(file.path, "rb") as stream:
        powers = range(9, os.path.getsize(file.path).bit_length())
        return any(os.pread(stream.fileno(), len(_SIGNATURE), 1 << power) == _SIGNATURE for power in powers)


HDF5 = FileReader(_is_hdf5, _read, takes=("variable",))
