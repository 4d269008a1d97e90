"""Libraries that are imported on first use, since consumers never need them, or since they are extras."""

import importlib
from types import ModuleType
from typing import Any

from shmbridge.errors import InputError

EXTRAS = {
    **dict.fromkeys(["xarray", "pandas", "netCDF4", "h5py", "zarr"], "arrays"),
    "python_calamine": "excel",
    "matplotlib": "plot",
}


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        how = f"; install it, or shmbridge[{EXTRAS[package]}]" if package in EXTRAS else ""
        raise InputError(f"this needs the package {package.replace('_', '-')} ({error}){how}") from None


class OnDemand:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(library(self._module), name)


pa, pc, arrow_csv, parquet = map(OnDemand, ["pyarrow", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet"])
