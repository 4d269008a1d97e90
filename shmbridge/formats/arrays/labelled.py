"""xarray's arrays as tensors: dimensions name the modes, and coordinates label them."""

from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor import DenseTensor, Labels
from shmbridge.tensor.labels.labels import as_text, default_names, without_midnights


def from_xarray(x: Any) -> DenseTensor:
    if hasattr(x, "data_vars"):
        if len(x.data_vars) != 1:
            raise InputError(f"pick one variable of this Dataset, as in x[NAME]; it has {list(x.data_vars)!r:.200}")
        x = next(iter(x.data_vars.values()))
    return DenseTensor(x.values, labels_of(x), nan_is_missing=True)


def labels_of(x: Any) -> Labels:
    """Dimensions that a library has made up count as unnamed."""
    names, coordinates = list(map(str, x.dims)), getattr(x, "coords", {})
    if len(set(names)) < len(names) or all(name.startswith(("dim_", "phony_dim_")) for name in names):
        names = list(default_names(len(names)))
    texts = (_texts(coordinates[name].values) if name in coordinates else None for name in x.dims)
    return Labels(x.shape, dict(zip(names, texts, strict=True)))


def _texts(values: np.ndarray[Any, Any]) -> list[str]:
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else as_text(value) for value in values]
    return without_midnights(texts)
