"""NetCDF files, which netCDF4 reads, masks and unpacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.arrays import conventions
from shmbridge.formats.arrays.netcdf_header import check_complete
from shmbridge.formats.arrays.variables import Array, Format, read_variable
from shmbridge.formats.libraries import OnDemand, library
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import DenseTensor

netcdf4 = OnDemand("netCDF4")


class _NetcdfArray(Array):
    def raw(self, key: Any) -> NDArray[Any]:
        if self.stored.dtype is str:
            return self._strings(key)
        self.stored.set_auto_maskandscale(False)
        self.stored.set_auto_chartostring(False)
        return super().raw(key)

    def values(self, key: Any) -> NDArray[Any]:
        if self.dtype.itemsize == 1:
            # The format gives bytes no default fill value, but netCDF4 would mask every 255 of an image.
            return super().values(key)
        if self._has_limits_of_another_type():
            unwritten = {"_FillValue": netcdf4.default_fillvals[self.dtype.str[1:]]}
            return conventions.decoded(self.raw(key), {**unwritten, **self.attributes})
        self.stored.set_auto_maskandscale(True)
        masked = self.stored[key]
        values = np.asarray(masked.data, np.result_type(masked.dtype, np.float32))
        if masked.mask is not np.ma.nomask:
            np.copyto(values, np.nan, where=masked.mask)
        return values

    def _strings(self, key: Any) -> NDArray[Any]:
        """Read them with h5py, through a stream, which HDF5 does not take for a file that is open already.

        If the caller has the file open too, as xarray leaves it, netCDF4 would crash when it next opens it. See
        https://github.com/Unidata/netcdf-c/issues/2510.
        """
        group = self.stored.group()
        with open(group.filepath(), "rb") as stream, library("h5py").File(stream) as file:
            return np.asarray(file[group.path][self.stored.name][key])

    def _has_limits_of_another_type(self) -> bool:
        """Tell whether it breaks the rule that these have the array's type. netCDF4 then ignores or misapplies them."""
        names = *conventions.FILL_VALUES, *conventions.RANGES
        types = {np.asarray(self.attributes[name]).dtype.name for name in names if name in self.attributes}
        return bool(types - {self.dtype.name})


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
        array = _NetcdfArray(variable, variable.shape, dtype, chunks, variable.dimensions, attributes)
        yield f"{group.path}/{name}".lstrip("/"), array
    for subgroup in group.groups.values():
        yield from _in_group(subgroup)


FORMAT = Format("NetCDF", _arrays)


def _read_classic(file: InputFile) -> DenseTensor:
    check_complete(file.path)
    return read_variable(FORMAT, file)


CLASSIC = FileReader(lambda file: file.start[:4] in (b"CDF\1", b"CDF\2", b"CDF\5"), _read_classic, takes=("variable",))
