"""Check cell weights, which say how many times each cell's loss counts. A weight of 0 makes its cell missing."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Shape, format_shape

# The largest weight must lie within this factor of 1, so that weighted sums of squares stay in the range of floats.
WIDEST_WEIGHT = 1e30


def means_no_weights(given: Any) -> bool:
    """Tell whether the setting `cell_weights` is the word "none"."""
    return isinstance(given, str) and given == "none"


def as_cell_weights(given: ArrayLike) -> NDArray[Any]:
    """Return an array of valid weights, as float32 or float64. Masked cells have no weight, and so count once."""
    weights = np.ma.filled(given, 1) if isinstance(given, np.ma.MaskedArray) else np.asarray(given)
    if weights.dtype.kind not in "biuf":
        raise InputError(f"cell weights are real numbers, found {weights.dtype}")
    weights = weights.astype(np.float32 if weights.dtype == np.float32 else np.float64, copy=False)
    check_cell_weights(weights)
    return weights


def check_cell_weights(weights: NDArray[Any]) -> None:
    """Refuse a weight that is negative, too large or not a number. Valid ones need no temporary array."""
    for extreme in weights.min(initial=0), weights.max(initial=0):
        if not 0 <= extreme <= WIDEST_WEIGHT:
            raise InputError(f"a cell weight is a number from 0 to {WIDEST_WEIGHT:g}, found {extreme:g}")


def check_spreads_over(own: Shape, shape: Shape) -> None:
    """Refuse an array of weights unless each of its `own` lengths is that of the tensor's `shape`, or 1."""
    if len(own) != len(shape) or any(length not in (1, whole) for length, whole in zip(own, shape, strict=True)):
        raise InputError(f"the cell weights have shape {format_shape(own)}, but the tensor has {format_shape(shape)}")
