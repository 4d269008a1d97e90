"""Decide whether a producer's parts have cell weights, and in which type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.chunks import CHUNK_LENGTH


def type_to_hold(weights: NDArray[Any] | None, value_type: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type for a part's values and its `weights`, which share one.

    That is the `value_type`, unless a weight would underflow in it, and so make its cell missing. No valid weight is
    large enough to overflow.
    """
    if weights is None or np.can_cast(weights.dtype, value_type):
        return value_type
    least = np.finfo(value_type).smallest_normal
    chunks: Any = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=CHUNK_LENGTH)
    would_underflow = any(((chunk > 0) & (chunk < least)).any() for chunk in chunks)
    return weights.dtype if would_underflow else value_type


def wants_weights(cell_weights: object) -> bool:
    """Return the `cell_weights` that were given for empty parts, where they are a flag and not the weights."""
    if not isinstance(cell_weights, bool | np.bool_):
        raise InputError(
            f"for empty parts, cell_weights is True or False, found {type(cell_weights).__name__}; "
            "write the weights to each part's cell_weights"
        )
    return bool(cell_weights)
