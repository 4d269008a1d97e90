"""Read HDF5 files with h5py. A file that the NetCDF library wrote is handed to that library instead."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays import conventions, netcdf
from shmbridge.formats.arrays.variables import Format, OpenArray, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import OnDemand
from shmbridge.tensor import DenseTensor, Shape

h5py = OnDemand("h5py")

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# NetCDF stores a dimension that has no coordinate as a dataset without data, whose attribute NAME begins like this.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_SMALLEST_USER_BLOCK = 512  # bytes; HDF5 allows this or any larger power of two before its signature


class _Hdf5Array(OpenArray):
    """An _Hdf5Array explains a read that fails for lack of a compression filter."""

    def raw(self, key: Any) -> NDArray[Any]:
        try:
            return super().raw(key)
        except OSError:
            self._require_filters()
            raise

    def _require_filters(self) -> None:
        """Raise an InputError that names any filter which is not installed. HDF5's own error names only a folder."""
        properties = self.stored.id.get_create_plist()
        for number in range(properties.get_nfilters()):
            code, *_ = properties.get_filter(number)
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"it is compressed by HDF5's filter {code}, which is not installed; "
                    "set HDF5_PLUGIN_PATH to a folder that has it, such as that of the package hdf5plugin"
                )


@contextmanager
def _open_arrays(path: str) -> Iterator[dict[str, OpenArray]]:
    """Yield the datasets of all groups in a file, by their paths."""
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit_links(names.append)
        members = {name: file.get(name) for name in names}  # None for a link that dangles
        yield {name: _wrap(member) for name, member in members.items() if _holds_data(member)}


def _holds_data(member: Any) -> bool:
    return isinstance(member, h5py.Dataset) and _BARE_DIMENSION not in str(member.attrs.get("NAME"))


def _wrap(dataset: Any) -> OpenArray:
    """Describe one of h5py's datasets as an OpenArray."""
    attributes = {name: _bytes_as_text(dataset.attrs[name]) for name in conventions.ATTRIBUTES if name in dataset.attrs}
    # HDF5's default fill value is zero, which is a value like any other. Only another number marks missing cells.
    default_fill = dataset.fillvalue if dataset.dtype.kind in "iuf" and dataset.fillvalue else None
    shape = dataset.shape or ()  # h5py gives None for a dataset without a dataspace
    dimensions = _dimensions(dataset, shape)
    return _Hdf5Array(dataset, shape, dataset.dtype, dataset.chunks, dimensions, attributes, default_fill)


def _dimensions(dataset: Any, shape: Shape) -> tuple[str, ...]:
    """Return the path of each axis's dimension scale, which is HDF5's coordinate. Return none unless all have one."""
    if dataset.is_scale and len(shape) == 1:
        return (dataset.name,)
    if shape and all(len(scales) for scales in dataset.dims):
        return tuple(scales[0].name for scales in dataset.dims)
    return ()


def _bytes_as_text(attribute: Any) -> Any:
    """Return an attribute with any text as a string. h5py gives text of a fixed length as bytes."""
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute


FORMAT = Format("HDF5", _open_arrays)


def _read(file: InputFile) -> DenseTensor:
    """Read the file with the library that wrote it, since netCDF4 and h5py each have filters that the other lacks."""
    with FORMAT.translating_errors(), h5py.File(os.fspath(file.path), "r") as opened:
        writer = str(opened.attrs.get("_NCProperties", ""))
    is_netcdf = bool(writer) and "h5netcdf" not in writer  # h5netcdf writes through h5py.
    return read_variable(netcdf.FORMAT if is_netcdf else FORMAT, file)


def _is_hdf5(file: InputFile) -> bool:
    """Tell whether the file has HDF5's signature, at its start or after a user block of any allowed size."""
    if file.start.startswith(_SIGNATURE):
        return True
    if not os.path.isfile(file.path):
        return False
    with open(file.path, "rb") as stream:
        file_size = os.path.getsize(file.path)
        offset = _SMALLEST_USER_BLOCK
        while offset <= file_size:
            if os.pread(stream.fileno(), len(_SIGNATURE), offset) == _SIGNATURE:
                return True
            offset *= 2
    return False


HDF5 = FileReader(_is_hdf5, _read, takes=("variable",))
