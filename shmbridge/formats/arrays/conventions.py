"""The CF conventions, by which attributes say what an array's numbers stand for. xarray applies most of them."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.libraries import OnDemand

xarray = OnDemand("xarray")

PACKING = "scale_factor", "add_offset", "_Unsigned"
FILL_VALUES = "_FillValue", "missing_value"
RANGES = "valid_range", "valid_min", "valid_max"
TIMES = "units", "calendar"
# These list the arrays that describe another one, such as its latitudes.
REFERENCES = "coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms"
ATTRIBUTES = *PACKING, *FILL_VALUES, *RANGES, *TIMES, *REFERENCES


def decoded(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return the values that stored numbers stand for, with NaN for fill values and those outside the valid range."""
    values = unpacked(raw, attributes)
    invalid = outside_valid_range(values, raw.dtype, attributes)
    return values if invalid is None else with_nan(values, invalid)


def unpacked(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return the values that stored numbers stand for, with NaN for fill values."""
    encoding = _packing(attributes)
    for name in FILL_VALUES:
        if (marks := numbers(attributes.get(name))).size:
            # Files often give the double -999.9 for an array of singles, none of which equals it.
            encoding[name] = (marks.astype(raw.dtype) if raw.dtype.kind == "f" else marks).squeeze()[()]
    if not encoding:
        return raw
    with warnings.catch_warnings(action="ignore"):  # it remarks on every array that has two fill values
        return np.asarray(xarray.decode_cf(xarray.Dataset({"x": (range(raw.ndim), raw, encoding)}))["x"])


def outside_valid_range(
    values: NDArray[Any], stored_type: np.dtype[Any], attributes: Mapping[str, Any]
) -> NDArray[np.bool_] | None:
    """Mark the unpacked `values` that lie outside the valid range, which xarray ignores. Return None if it has none."""
    both = numbers(attributes.get("valid_range"))
    lowest = numbers(attributes.get("valid_min", both[:1]))
    highest = numbers(attributes.get("valid_max", both[1:2]))
    if not (lowest.size or highest.size):
        return None
    packing = _packing(attributes)
    invalid = np.zeros(values.shape, bool)
    for limit, is_lower in (lowest, True), (highest, False):
        # Files give the range of packed values in either unit, and its type tells which.
        if packing and (limit.dtype.kind == "f") == (stored_type.kind == "f"):
            if stored_type.kind != "f" and "_Unsigned" not in packing:
                limit = limit.clip(np.iinfo(stored_type).min, np.iinfo(stored_type).max)
            limit = unpacked(limit.astype(stored_type), packing)
            is_lower ^= bool(packing.get("scale_factor", 1) < 0)
        for end in limit.astype(values.dtype) if values.dtype.kind == "f" else limit:
            invalid |= values < end if is_lower else values > end
    return invalid


def with_nan(values: NDArray[Any], is_missing: NDArray[np.bool_]) -> NDArray[Any]:
    """Return a copy as floats, with NaN in the missing cells."""
    return np.where(is_missing, np.float32("nan"), values)


def numbers(attribute: Any) -> NDArray[Any]:
    """Return an attribute as a vector, which is empty if the attribute is text or None."""
    found = np.ravel(attribute)
    return found if found.dtype.kind in "iuf" else np.empty(0)


def _packing(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.ravel(attributes[name])[0] for name in PACKING if name in attributes}
