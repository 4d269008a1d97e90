"""Apply the Climate and Forecast (CF) conventions, by which attributes say what an array's stored numbers mean.

An array is *packed* if it stores small integers that must be scaled and shifted to give its values. A *fill value* is
a stored number that marks a cell as missing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError

# These are the names of the attributes that matter to us, by their purpose.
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
    """Return raw * scale_factor + add_offset, with NaN where `raw` holds a fill value.

    This is computed in floats that are wide enough for both the array and the attributes. We do not leave it to
    netCDF4 or xarray, which compute it in the attributes' type, where it can overflow or lose digits.
    """
    if raw.dtype.kind not in "iuf":
        return raw
    stored = _with_declared_sign(raw, attributes)
    scaling = _scaling(attributes)
    fill_values = _fill_values(attributes)
    if not (scaling or fill_values):
        return stored
    float_type = np.result_type(np.float32, stored.dtype, *scaling.values())
    values = stored.astype(float_type, copy=bool(scaling))  # Scaling is done in place, so it needs a copy.
    for fill_value in fill_values:
        # Files often give the double -999.9 for an array of singles, none of which equals it.
        rounded = fill_value.astype(raw.dtype) if raw.dtype.kind == "f" else fill_value
        is_fill = raw == rounded
        if stored is not raw:  # With _Unsigned, a file may give the fill value as signed or as unsigned.
            is_fill |= stored == fill_value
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
    """Mark the unpacked `values` that lie outside the valid range. Return None if the attributes give no range.

    `stored_type` is the type that the array had before it was unpacked. xarray does not apply the range itself.
    """
    valid_range = numbers(attributes.get("valid_range"))
    lowest = numbers(attributes.get("valid_min", valid_range[:1]))
    highest = numbers(attributes.get("valid_max", valid_range[1:2]))
    if not (lowest.size or highest.size) or values.dtype.kind not in "iuf":
        return None
    packing = {name: attributes[name] for name in PACKING if name in attributes}
    invalid = np.zeros(values.shape, bool)
    for limits, is_lower in (lowest, True), (highest, False):
        # The range should be in stored units, but files of packed integers often give it in unpacked floats.
        is_unpacked = limits.dtype.kind == "f" and stored_type.kind != "f"
        if packing and not is_unpacked:
            limits = _unpacked_limits(limits, stored_type, packing)
            if _scaling(packing).get("scale_factor", 1) < 0:  # That turns the lowest number into the highest value.
                is_lower = not is_lower
        if values.dtype.kind == "f":
            limits = limits.astype(values.dtype)
        for limit in limits:  # There is normally one, or none if the range is open at this end.
            invalid |= values < limit if is_lower else values > limit
    return invalid


def _unpacked_limits(limits: NDArray[Any], stored_type: np.dtype[Any], packing: Mapping[str, Any]) -> NDArray[Any]:
    """Convert limits from stored units to values, in the very way that the array's own numbers are converted."""
    if stored_type.kind != "f" and "_Unsigned" not in packing:  # A limit beyond the type must not wrap round.
        limits = limits.clip(np.iinfo(stored_type).min, np.iinfo(stored_type).max)
    return unpacked(limits.astype(stored_type), packing)


def with_nan(values: NDArray[Any], is_missing: NDArray[np.bool_]) -> NDArray[Any]:
    """Return a copy of `values` as floats, with NaN in the missing cells."""
    return np.where(is_missing, np.float32("nan"), values)


def numbers(attribute: Any) -> NDArray[Any]:
    """Return an attribute as a vector, which is empty if the attribute is text or None."""
    found = np.ravel(attribute)
    return found if found.dtype.kind in "iuf" else np.empty(0)


def _fill_values(attributes: Mapping[str, Any]) -> list[Any]:
    """Return the stored numbers that mark a cell as missing. NaN is left out, since it needs no replacing."""
    found = []
    for name in FILL_VALUES:
        found += [number for number in numbers(attributes.get(name)) if not np.isnan(number)]
    return found


def _with_declared_sign(raw: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Return integers as signed or unsigned, as ``_Unsigned`` declares. Classic NetCDF stores only signed types."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    if kind is None or raw.dtype.kind == "f":
        return raw
    return raw.astype(f"{kind}{raw.dtype.itemsize}")


def _scaling(attributes: Mapping[str, Any]) -> dict[str, np.floating[Any]]:
    """Return those of the attributes ``scale_factor`` and ``add_offset`` that are given, as floats by name."""
    found = {}
    for name in SCALING:
        if (attribute := attributes.get(name)) is not None:
            given = numbers(attribute)
            if given.size != 1:
                raise InputError(f"the array's attribute {name} must be one number; found {attribute!r:.80}")
            found[name] = given[0] if given.dtype.kind == "f" else np.float64(given[0])
    return found
