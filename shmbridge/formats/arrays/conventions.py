"""The CF conventions, by which attributes say what an array's numbers stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError

SCALING = "scale_factor", "add_offset"
PACKING = *SCALING, "_Unsigned"
FILL_VALUES = "_FillValue", "missing_value"
RANGES = "valid_range", "valid_min", "valid_max"
# These say that a coordinate's numbers are times, or truth values.
MEANINGS = "units", "calendar", "dtype"
# These list the arrays that describe another one, such as its latitudes.
REFERENCES = "coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms"
ATTRIBUTES = *PACKING, *FILL_VALUES, *RANGES, *MEANINGS, *REFERENCES


def decoded(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return the values that stored numbers stand for, with NaN for fill values and those outside the valid range."""
    values = unpacked(raw, attributes)
    invalid = outside_valid_range(values, raw.dtype, attributes)
    return values if invalid is None else with_nan(values, invalid)


def unpacked(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return stored number * scale_factor + add_offset, with NaN for fill values.

    netCDF4 and xarray both compute this in the attributes' type, in which it can overflow or lose digits.
    """
    if raw.dtype.kind not in "iuf":
        return raw
    stored = _with_declared_sign(raw, attributes)
    scaling = _scaling(attributes)
    marks = [mark for name in FILL_VALUES for mark in numbers(attributes.get(name)) if not np.isnan(mark)]
    if not (scaling or marks):
        return stored
    values = stored.astype(np.result_type(np.float32, stored.dtype, *scaling.values()), copy=bool(scaling))
    for mark in marks:
        # Files often give the double -999.9 for an array of singles, none of which equals it.
        is_fill = raw == (mark.astype(raw.dtype) if raw.dtype.kind == "f" else mark)
        if stored is not raw:  # Then the mark may have either sign.
            is_fill |= stored == mark
        if is_fill.any():
            values = with_nan(values, is_fill)
    if "scale_factor" in scaling:
        values *= scaling["scale_factor"]
    if "add_offset" in scaling:
        values += scaling["add_offset"]
    return values


def outside_valid_range(
    values: NDArray[Any], stored_type: np.dtype[Any], attributes: Mapping[str, Any]
) -> NDArray[np.bool_] | None:
    """Mark the unpacked `values` that lie outside the valid range, which xarray ignores. Return None if it has none."""
    both = numbers(attributes.get("valid_range"))
    lowest = numbers(attributes.get("valid_min", both[:1]))
    highest = numbers(attributes.get("valid_max", both[1:2]))
    if not (lowest.size or highest.size) or values.dtype.kind not in "iuf":
        return None
    packing = {name: attributes[name] for name in PACKING if name in attributes}
    invalid = np.zeros(values.shape, bool)
    for limit, is_lower in (lowest, True), (highest, False):
        # The range should be in stored units, but files of packed integers often give it in unpacked floats.
        is_unpacked = limit.dtype.kind == "f" and stored_type.kind != "f"
        if packing and not is_unpacked:
            if stored_type.kind != "f" and "_Unsigned" not in packing:
                limit = limit.clip(np.iinfo(stored_type).min, np.iinfo(stored_type).max)
            limit = unpacked(limit.astype(stored_type), packing)
            is_lower ^= bool(_scaling(packing).get("scale_factor", 1) < 0)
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


def _with_declared_sign(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return integers as ``_Unsigned`` declares them. Classic NetCDF has only signed types."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    if kind is None or raw.dtype.kind == "f":
        return raw
    return raw.astype(f"{kind}{raw.dtype.itemsize}")


def _scaling(attributes: Mapping[str, Any]) -> dict[str, np.floating[Any]]:
    """Return the scale factor and the offset, as far as they are given, as floats."""
    found = {}
    for name in SCALING:
        if (attribute := attributes.get(name)) is not None:
            given = numbers(attribute)
            if given.size != 1:
                raise InputError(f"the array's attribute {name} must be one number; found {attribute!r:.80}")
            found[name] = given[0] if given.dtype.kind == "f" else np.float64(given[0])
    return found
