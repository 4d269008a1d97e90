"""MATLAB's ``.mat`` files: dense arrays and sparse matrices, also inside structures."""

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrays.variables import chosen
from shmbridge.formats.libraries import library
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import DenseTensor, Labels, SparseTensor, Tensor


def _read(file: InputFile) -> Tensor:
    scipy_io = library("scipy.io")
    try:
        if file.start.startswith(b"MATLAB 7.3"):  # which is HDF5, with the axes reversed
            with library("h5py").File(os.fspath(file.path), "r") as opened:
                arrays = dict(_flattened(opened))
                x = arrays[chosen(arrays, file.source.variable)][...].T
        else:
            arrays = dict(_flattened(scipy_io.loadmat(os.fspath(file.path), appendmat=False, struct_as_record=False)))
            x = arrays[chosen(arrays, file.source.variable)]
    except InputError:
        raise
    except (OSError, ValueError, TypeError, IndexError, zlib.error, scipy_io.matlab.MatReadError) as error:
        raise InputError(f"this MATLAB file is damaged or cut short: {error}") from None
    if hasattr(x, "tocoo"):
        coords, is_nan = np.array((x := x.tocoo()).coords), np.isnan(x.data)
        labels = Labels(x.shape, base=1)
        return SparseTensor(coords[:, ~is_nan], x.data[~is_nan], x.shape, labels, missing_cells=coords[:, is_nan])
    return DenseTensor(x, Labels(x.shape, base=1), nan_is_missing=True)


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields of a structure are named as in MATLAB: ``eem.data``."""
    for name, value in fields.items():
        attributes = getattr(value, "attrs", {})
        if name.startswith(("_", "#")) or attributes.get("MATLAB_class") == b"char" or "MATLAB_sparse" in attributes:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif (
            getattr(value, "dtype", None) == "O"
            and not attributes
            and value.size == 1
            and hasattr(value.item(), "_fieldnames")
        ):
            yield from _flattened(vars(value.item()), f"{prefix}{name}.")
        elif hasattr(value, "dtype"):
            yield f"{prefix}{name}", value


MATLAB = FileReader(
    lambda file: file.start.startswith((b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT")), _read, takes=("variable",)
)
