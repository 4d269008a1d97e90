"""NetCDF files, whose stored numbers netCDF4 reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.netcdf_header import check_complete
from shmbridge.formats.arrays.variables import Array, Format, read_variable
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.on_demand import OnDemand, library
from shmbridge.tensor import DenseTensor

netcdf4 = OnDemand("netCDF4")


class _NetcdfArray(Array):
    def raw(self, key: Any) -> NDArray[Any]:
        if self.stored.dtype is str:
            return self._strings(key)
        self.stored.set_auto_maskandscale(False)
        self.stored.set_auto_chartostring(False)
        return super().raw(key)

    def _strings(self, key: Any) -> NDArray[Any]:
        """Read them with h5py, through a stream, which HDF5 does not take for a file that is open already.

        If the caller has the file open too, as xarray leaves it, netCDF4 would crash when it next opens it. See
        https://github.com/Unidata/netcdf-c/issues/2510.
        """
        group = self.stored.group()
        with open(group.filepath(), "rb") as stream, library("h5py").File(stream) as file:
            return np.asarray(file[group.path][self.stored.name][key])


@contextmanager
def _arrays(path: str) -> Iterator[dict[str, Array]]:
    with netcdf4.Dataset(path) as dataset:
        yield dict(_in_group(dataset))


def _in_group(group: Any) -> Iterator[tuple[str, Array]]:
    for name, variable in group.variables.items():
        dtype = np.dtype(object if isinstance(variable.datatype, netcdf4.VLType) else variable.dtype)
        chunking = variable.chunking()
        chunks = tuple(chunking) if isinstance(chunking, list) else None
        attributes = {key: variable.getncattr(key) for key in variable.ncattrs() if key in conventions.ATTRIBUTES}
        unwritten = variable.get_fill_value() if dtype.kind in "iuf" else None  # also None if filling is off
        array = _NetcdfArray(variable, variable.shape, dtype, chunks, variable.dimensions, attributes, unwritten)
        yield f"{group.path}/{name}".lstrip("/"), array
    for subgroup in group.groups.values():
        yield from _in_group(subgroup)


FORMAT = Format("NetCDF", _arrays)


def _read_classic(file: InputFile) -> DenseTensor:
    check_complete(file.path)
    return read_variable(FORMAT, file)


CLASSIC = FileReader(lambda file: file.start[:4] in (b"CDF\1", b"CDF\2", b"CDF\5"), _read_classic, takes=("variable",))
