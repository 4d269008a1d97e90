"""MATLAB's ``.mat`` files: dense arrays, sparse matrices and Tensor Toolbox's tensors, also inside structures."""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.choice import chosen
from shmbridge.formats.arrays.matlab_workspace import Structure, Value, workspace
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import DenseTensor, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import checked_shape
from shmbridge.tensor.missing import Unlisted

# Tensor Toolbox's classes. Each of their fields is only a part of what the object stands for.
_TOOLBOX = "tensor", "sptensor", "ktensor", "ttensor", "sptenmat", "symtensor", "symktensor", "sumtensor"


def _read(file: InputFile) -> Tensor:
    with workspace(file) as variables:
        members = dict(_flattened(variables))
        objects = {name: each for name, each in members.items() if isinstance(each, Structure) and _is_toolbox(each)}
        parts = {name for name in members if name.startswith(tuple(f"{owner}." for owner in objects))}
        values = {name: each for name, each in members.items() if isinstance(each, Value)}
        values |= {name: _toolbox_value(each) for name, each in objects.items()}
        content = values[chosen(values, file.source.variable, parts)].load()
        if isinstance(content, SparseTensor):
            return content
        if isinstance(content, np.ndarray):
            return DenseTensor(content, Labels(content.shape, base=1), nan_is_missing=True)
        entries = content.tocoo()
        return _sparse_tensor(np.array(entries.coords), entries.data, entries.shape, Unlisted.ZEROS)


def _flattened(fields: Mapping[str, Value | Structure], prefix: str = "") -> Iterator[tuple[str, Value | Structure]]:
    """Give the variables and their fields, which are named as in MATLAB: ``eem.data``."""
    for name, member in fields.items():
        yield prefix + name, member
        if isinstance(member, Structure):
            yield from _flattened(member.fields, f"{prefix}{name}.")


def _is_toolbox(structure: Structure) -> bool:
    return structure.class_name in _TOOLBOX or _is_sptensor(structure)


def _is_sptensor(structure: Structure) -> bool:
    """Go by its fields, since ``struct(X)`` keeps those and drops the class."""
    return {"subs", "vals", "size"} <= set(structure.fields)


def _toolbox_value(structure: Structure) -> Value:
    """Return the object as one value. Only a ``tensor`` and an ``sptensor`` are arrays of numbers."""
    if not (_is_sptensor(structure) or structure.class_name == "tensor"):
        return Value.other()
    shape = tuple(int(length) for length in structure.load("size").ravel())
    if _is_sptensor(structure):
        return Value(shape, np.dtype(float), partial(_load_sptensor, structure, shape))
    # MATLAB drops an array's last modes if they have length 1.
    return Value(shape, np.dtype(float), lambda: structure.load("data").reshape(shape, order="F"))


def _load_sptensor(structure: Structure, shape: Shape) -> SparseTensor:
    is_incomplete = "type" in structure.fields and "incomplete" in str(structure.load("type"))
    unlisted = Unlisted.UNKNOWN if is_incomplete else Unlisted.ZEROS
    subscripts = structure.load("subs").reshape(-1, len(checked_shape(shape)))
    if ((subscripts < 1) | (subscripts > shape)).any():
        raise InputError(f"this sptensor has subscripts outside its size, {list(shape)}")
    return _sparse_tensor(subscripts.T - 1, structure.load("vals").ravel(), shape, unlisted)


def _sparse_tensor(coords: NDArray[Any], values: NDArray[Any], shape: Shape, unlisted: Unlisted) -> SparseTensor:
    """Return the tensor whose NaN are missing cells."""
    is_nan = np.isnan(values)
    missing = coords[:, is_nan].astype(np.int64)
    labels = Labels(shape, base=1)
    return SparseTensor(coords[:, ~is_nan], values[~is_nan], shape, labels, missing_cells=missing, unlisted=unlisted)


def _is_version_4(start: bytes) -> bool:
    """Tell it by the five integers with which it begins, since it has no signature."""
    if len(start) < struct.calcsize("5i"):
        return False
    for byte_order, machine in ("<", 0), (">", 1):
        type_code, _, _, is_complex, name_length = struct.unpack_from(f"{byte_order}5I", start)
        # The code's decimal digits are the machine, a zero, the type of number and the kind of matrix.
        is_code = type_code // 100 == 10 * machine and type_code // 10 % 10 <= 5 and type_code % 10 <= 2
        if is_code and is_complex <= 1 and 0 < name_length < 256:
            return True
    return False


MATLAB = FileReader(
    lambda file: (
        file.start.startswith((b"MATLAB 5.0 MAT", b"MATLAB 7.0 MAT", b"MATLAB 7.3 MAT")) or _is_version_4(file.start)
    ),
    _read,
    takes=("variable",),
)
