"""Convert xarray's arrays to tensors. Their dimensions name the modes, and their coordinates label the indices."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays import conventions
from shmbridge.tensor import DenseTensor, Labels
from shmbridge.tensor.labels.labels import as_text, default_names, without_midnights

log = logging.getLogger(__name__)


def from_xarray(x: Any) -> DenseTensor:
    """Return the tensor of a ``DataArray``, or of the only variable of a ``Dataset``."""
    if hasattr(x, "data_vars"):
        if len(x.data_vars) != 1:
            raise InputError(f"pick one variable of this Dataset, as in x[NAME]; it has {list(x.data_vars)!r:.200}")
        x = next(iter(x.data_vars.values()))
    coordinates = getattr(x, "coords", {})
    texts = (label_texts(coordinates[name].values) if name in coordinates else None for name in x.dims)
    labels = Labels(x.shape, dict(zip(mode_names(x.dims), texts, strict=True)))
    return DenseTensor(_valid_values(x), labels, nan_is_missing=True)


def _valid_values(x: Any) -> NDArray[Any]:
    """Return the values of a ``DataArray``. If they are still as a file gave them, put NaN outside the valid range.

    The range of temperatures in kelvin says nothing of anomalies, or of degrees Celsius. ``x - 273.15`` shows that the
    values are new by dropping the encoding. But ``x -= 273.15`` and ``x.copy(data=...)`` keep it, and then the only
    sign is that most values lie outside the range.
    """
    values = conventions.unpacked(x.values, x.attrs)
    stored_type = np.dtype(x.encoding.get("dtype", x.dtype))
    attributes = x.encoding | x.attrs
    invalid = conventions.outside_valid_range(values, stored_type, attributes)
    if invalid is None or not invalid.any():
        return values
    count = np.count_nonzero(invalid)
    is_most = 2 * count > np.count_nonzero(~np.isnan(values))
    is_from_file = "dtype" in x.encoding
    if is_most or not is_from_file:
        log.warning(
            "%s cells lie outside the array's valid range, and are kept, since %s; "
            "if they are missing, set them to NaN with x.where",
            f"{count:,}",
            "they are most of its values" if is_most else "it is not as a file gave it",
        )
        return values
    log.warning(
        "%s cells lie outside the array's valid range, and are missing; to keep them, delete its attribute %s",
        f"{count:,}",
        " and ".join(name for name in conventions.RANGES if name in attributes),
    )
    return conventions.with_nan(values, invalid)


def mode_names(dimensions: Sequence[object]) -> Sequence[str]:
    """Return the dimensions' names, or the default ones if they repeat or a library has made them up."""
    names = list(map(str, dimensions))
    if len(set(names)) < len(names) or all(name.startswith(("dim_", "phony_dim_")) for name in names):
        return default_names(len(names))
    return names


def label_texts(values: NDArray[Any]) -> list[str]:
    """Return the labels for a coordinate's values."""
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else as_text(value) for value in values]
    return without_midnights(texts)
