"""Choose which of a file's arrays is the tensor."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from shmbridge.errors import InputError
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.labels import find_name, printable

log = logging.getLogger(__name__)


def choose_array(arrays: Mapping[str, Any], wanted: str | None, auxiliary: Collection[str]) -> str:
    """Return the name of the array that is `wanted`, or else of the only one that is likely to be a tensor.

    Each of the `arrays` has a shape and a dtype. The `auxiliary` ones, such as coordinates, are chosen only if they
    are wanted. A vector is chosen only if there is no array with two modes that are longer than 1.
    """
    shapes = {name: array.shape for name, array in arrays.items() if array.dtype.kind in "biufc" and array.shape}
    if shapes and wanted is not None:
        position = find_name(wanted.removeprefix("/"), shapes, "variable")
        return list(shapes)[position]
    candidates = [name for name in shapes if name not in auxiliary]
    if not candidates:
        others = f", only {list(arrays)!r:.200}" if arrays else ""
        raise InputError(f"it holds no array of real numbers that could be a tensor{others}")
    likely = [name for name in candidates if not _is_vector(shapes[name])] or candidates
    listed = printable(", ".join(f"{name} ({format_shape(shapes[name])})" for name in likely))
    if len(likely) > 1:
        raise InputError(f"it holds several arrays, so pick one with `variable`: {listed:.600}")
    if len(arrays) > 1:
        log.info("picked the array %.200s; `variable` picks another", listed)
    return likely[0]


def _is_vector(shape: Shape) -> bool:
    """Tell whether at most one mode is longer than 1."""
    return sum(length > 1 for length in shape) <= 1
