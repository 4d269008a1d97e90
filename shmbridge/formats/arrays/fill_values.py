"""From the numbers in a file to the values that they stand for, by the CF conventions. Unknown ones are NaN."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.libraries import library

_PACKING = "scale_factor", "add_offset", "_Unsigned"


def decoded(raw: NDArray[Any], attributes: Mapping[str, Any], unwritten: Any) -> NDArray[Any]:
    """`unwritten` is what the format leaves in cells that got no value. xarray knows neither that nor valid ranges."""
    marks = [*_numbers(attributes.get("_FillValue", unwritten)), *_numbers(attributes.get("missing_value"))]
    values, packing = raw, {name: np.ravel(attributes[name])[0] for name in _PACKING if name in attributes}
    if packing:
        xarray = library("xarray")
        values = xarray.decode_cf(xarray.Dataset({"x": ("cell", raw.ravel(), packing)}))["x"].values.reshape(raw.shape)
    both = _numbers(attributes.get("valid_range"))
    lows, highs = (
        _numbers(attributes.get(name, end)) for name, end in (("valid_min", both[:1]), ("valid_max", both[1:2]))
    )
    if not (marks or lows.size or highs.size):
        return values
    is_unknown = np.isin(raw, np.array(marks, raw.dtype if raw.dtype.kind == "f" else None))
    for ends, is_beyond in (lows, np.less), (highs, np.greater):
        # Files give the range of packed values in either unit, and its type tells which.
        judged = values if ends.dtype.kind != raw.dtype.kind or "_Unsigned" in packing else raw
        for end in ends.astype(judged.dtype):
            is_unknown |= is_beyond(judged, end)
    return np.where(is_unknown, np.nan, values.astype(np.result_type(values, np.float32), copy=False))


def _numbers(attribute: Any) -> NDArray[Any]:
    return found if (found := np.ravel(attribute)).dtype.kind in "iuf" else np.empty(0)
