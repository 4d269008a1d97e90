"""The tests of array files share this labelled tensor with gaps, and these ways to write it."""

import numpy as np
import pytest
import xarray
from helpers import planted

WHOLE = planted((6, 9, 4), 2)[...]  # of rank 2
HOLED = np.where(np.arange(WHOLE.size).reshape(WHOLE.shape) % 11, WHOLE, np.nan)  # Every eleventh cell is missing.
COORDS = {
    "day": np.arange("2024-02-27", "2024-03-04", dtype="M8[D]"),
    "depth": np.float32(0.1) * np.arange(9, dtype="f4"),
    "dye": list("abcd"),
}
ARRAY = xarray.DataArray(HOLED, COORDS, ["day", "depth", "dye"], "heat")

# Each of these writes one of xarray's objects in the format that suits the file's name.
WRITERS = {
    "classic.nc": lambda data, name, **more: data.to_netcdf(name, format="NETCDF3_CLASSIC", **more),
    "x.nc": lambda data, name, **more: data.to_netcdf(name, **more),
    "x.zarr": lambda data, name, **more: data.to_zarr(name, consolidated=False, **more),
}

IGNORE_LIBRARY_WARNINGS = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::RuntimeWarning"
)
