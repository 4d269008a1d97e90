"""Read NetCDF files with netCDF4. It gives only the stored numbers, and `conventions` decodes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.netcdf_header import check_complete
from shmbridge.formats.arrays.variables import Format, OpenArray, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import OnDemand, library
from shmbridge.tensor import DenseTensor

netcdf4 = OnDemand("netCDF4")

# The classic formats begin so. A NetCDF-4 file is an HDF5 file, and comes here from that reader.
_CLASSIC_SIGNATURES = b"CDF\1", b"CDF\2", b"CDF\5"


class _NetcdfArray(OpenArray):
    """A _NetcdfArray reads a variable with netCDF4's own decoding turned off."""

    def raw(self, key: Any) -> NDArray[Any]:
        if self.stored.dtype is str:
            return self._strings(key)
        self.stored.set_auto_maskandscale(False)
        self.stored.set_auto_chartostring(False)
        return super().raw(key)

    def _strings(self, key: Any) -> NDArray[Any]:
        """Read variable-length strings with h5py, since reading them with netCDF4 can lead to a crash.

        If the user has the file open too, as xarray leaves it, netCDF4 would crash when it next opens the file. See
        https://github.com/Unidata/netcdf-c/issues/2510. h5py gets a stream and not the path, so that HDF5 does not
        notice that the file is open already.
        """
        group = self.stored.group()
        with open(group.filepath(), "rb") as stream, library("h5py").File(stream) as file:
            return np.asarray(file[group.path][self.stored.name][key])


@contextmanager
def _open_arrays(path: str) -> Iterator[dict[str, OpenArray]]:
    """Yield the variables of all groups in a file, by their paths."""
    with netcdf4.Dataset(path) as dataset:
        yield dict(_arrays_under(dataset))


def _arrays_under(group: Any) -> Iterator[tuple[str, OpenArray]]:
    """Yield the path and the array of each variable in `group`, and in the groups below it."""
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), _wrap(variable)
    for subgroup in group.groups.values():
        yield from _arrays_under(subgroup)


def _wrap(variable: Any) -> OpenArray:
    """Describe one of netCDF4's variables as an OpenArray."""
    is_ragged = isinstance(variable.datatype, netcdf4.VLType)
    dtype = np.dtype(object if is_ragged else variable.dtype)
    chunking = variable.chunking()  # "contiguous" or None if there are no chunks
    chunks = tuple(chunking) if isinstance(chunking, list) else None
    attributes = {key: variable.getncattr(key) for key in variable.ncattrs() if key in conventions.ATTRIBUTES}
    default_fill = variable.get_fill_value() if dtype.kind in "iuf" else None  # also None if filling is off
    return _NetcdfArray(variable, variable.shape, dtype, chunks, variable.dimensions, attributes, default_fill)


FORMAT = Format("NetCDF", _open_arrays)


def _read_classic(file: InputFile) -> DenseTensor:
    check_complete(file.path)
    return read_variable(FORMAT, file)


CLASSIC = FileReader(lambda file: file.start.startswith(_CLASSIC_SIGNATURES), _read_classic, takes=("variable",))
