"""Read a tensor from MATLAB's ``.mat`` files.

It may be a dense array, a sparse matrix, or a tensor of Tensor Toolbox, and it may lie inside a structure.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.choice import choose_array
from shmbridge.formats.arrays.matlab_workspace import Structure, Value, workspace
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import DenseTensor, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import checked_shape
from shmbridge.tensor.missing import Unlisted

# These are Tensor Toolbox's classes. A field of such an object is only a piece of the tensor that the object means.
_TOOLBOX_CLASSES = "tensor", "sptensor", "ktensor", "ttensor", "sptenmat", "symtensor", "symktensor", "sumtensor"

_SIGNATURES = b"MATLAB 5.0 MAT", b"MATLAB 7.0 MAT", b"MATLAB 7.3 MAT"  # Version 4 has none.


def _read(file: InputFile) -> Tensor:
    """Return the variable that the user has named, or else the only one that is likely to be a tensor."""
    with workspace(file) as variables:
        members = dict(_flattened(variables))
        values = {name: member for name, member in members.items() if isinstance(member, Value)}
        toolbox_fields: set[str] = set()  # These are read only if the user names one.
        for name, member in members.items():
            if isinstance(member, Structure) and _is_toolbox(member):
                values[name] = _toolbox_value(member)
                toolbox_fields.update(other for other in members if other.startswith(f"{name}."))
        chosen = choose_array(values, file.source.variable, toolbox_fields)
        content = values[chosen].load()
        if isinstance(content, SparseTensor):
            return content
        if isinstance(content, np.ndarray):
            return DenseTensor(content, Labels(content.shape, base=1), nan_is_missing=True)
        entries = content.tocoo()  # What is left is one of scipy's sparse matrices.
        return _sparse_tensor(np.array(entries.coords), entries.data, entries.shape, Unlisted.ZEROS)


def _flattened(fields: Mapping[str, Value | Structure], prefix: str = "") -> Iterator[tuple[str, Value | Structure]]:
    """Yield each variable and each field inside one, with its name as MATLAB writes it, such as ``eem.data``."""
    for name, member in fields.items():
        yield prefix + name, member
        if isinstance(member, Structure):
            yield from _flattened(member.fields, f"{prefix}{name}.")


def _is_toolbox(structure: Structure) -> bool:
    return structure.class_name in _TOOLBOX_CLASSES or _is_sptensor(structure)


def _is_sptensor(structure: Structure) -> bool:
    """Tell an ``sptensor`` by its fields, since MATLAB's ``struct(X)`` keeps those and drops the class."""
    return {"subs", "vals", "size"} <= set(structure.fields)


def _toolbox_value(structure: Structure) -> Value:
    """Return an object of Tensor Toolbox as one Value. Only a ``tensor`` or an ``sptensor`` counts as an array."""
    if not (_is_sptensor(structure) or structure.class_name == "tensor"):
        return Value.non_numeric()
    shape = tuple(int(length) for length in structure.load("size").ravel())
    if _is_sptensor(structure):
        return Value(shape, np.dtype(float), partial(_load_sptensor, structure, shape))
    # MATLAB drops an array's last modes if they have length 1.
    return Value(shape, np.dtype(float), lambda: structure.load("data").reshape(shape, order="F"))


def _load_sptensor(structure: Structure, shape: Shape) -> SparseTensor:
    """Read an ``sptensor``. If its type is "incomplete", the cells that it does not list are unknown, and not zero."""
    is_incomplete = "type" in structure.fields and "incomplete" in str(structure.load("type"))
    unlisted = Unlisted.UNKNOWN if is_incomplete else Unlisted.ZEROS
    subscripts = structure.load("subs").reshape(-1, len(checked_shape(shape)))
    if ((subscripts < 1) | (subscripts > shape)).any():
        raise InputError(f"this sptensor has subscripts outside its size, {list(shape)}")
    return _sparse_tensor(subscripts.T - 1, structure.load("vals").ravel(), shape, unlisted)


def _sparse_tensor(coords: NDArray[Any], values: NDArray[Any], shape: Shape, unlisted: Unlisted) -> SparseTensor:
    """Return the tensor with these entries, whose `coords` count from 0. An entry that is NaN is a missing cell."""
    is_nan = np.isnan(values)
    missing = coords[:, is_nan].astype(np.int64)
    labels = Labels(shape, base=1)
    return SparseTensor(coords[:, ~is_nan], values[~is_nan], shape, labels, missing_cells=missing, unlisted=unlisted)


def _is_version_4(start: bytes) -> bool:
    """Tell whether a file's first bytes are plausible as the five integers with which a MATLAB 4 file begins."""
    if len(start) < struct.calcsize("5i"):
        return False
    for byte_order, expected_machine in ("<", 0), (">", 1):
        type_code, _rows, _columns, is_complex, name_length = struct.unpack_from(f"{byte_order}5I", start)
        # The type code has four decimal digits.
        machine = type_code // 1000
        reserved = type_code // 100 % 10
        number_type = type_code // 10 % 10  # from 0 for doubles to 5 for bytes
        matrix_kind = type_code % 10  # 0 for dense, 1 for text and 2 for sparse
        is_type_code = machine == expected_machine and reserved == 0 and number_type <= 5 and matrix_kind <= 2
        if is_type_code and is_complex <= 1 and 0 < name_length < 256:
            return True
    return False


def _is_matlab(file: InputFile) -> bool:
    return file.start.startswith(_SIGNATURES) or _is_version_4(file.start)


MATLAB = FileReader(_is_matlab, _read, takes=("variable",))
